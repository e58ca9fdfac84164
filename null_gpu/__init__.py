"""The null GPU: runs the CUDA path of a job with no GPU. docs/null-gpu.md is its guide.

A preloaded library stands in for an H100 and records what is asked of it. One process plays one rank of a job of any
size, either from the command line (`python -m null_gpu --help`) or from Python:

    from null_gpu.engine import batch_for, build_engine
    from null_gpu.processes import run_as
    from null_gpu.role import Role
    from null_gpu.tracing import measure

    def one_step(flags):
        engine = build_engine(flags)
        batch = batch_for(engine)
        return measure(lambda: engine.train_step(batch))

    if __name__ == "__main__":
        flags = "--preset llama3-8b --bf16 --lr 1e-4 --train-iters 9 --tensor-model-parallel-size 8"
        print(run_as(Role(rank=3, world_size=8), one_step, flags).counts)

Only `null_gpu.engine` imports the product's engine, so other frameworks run here too: see `null_gpu.peers.join`.
"""
