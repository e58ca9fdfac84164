"""Us and our peers on the null GPU, where CUDA's host code runs and no kernel does: `python -m benchmarks.cuda`.

Memory, launches, bytes and host time are measured. GPU time is not: it is a model, worked out from the trace.

    jobs             what is trained, and by whom
    contenders/      each framework's training step
    worker           one contender's process, which `process` starts
    recorder         a step as `activities`, with the work that `operators` and `triton_kernels` find in each launch
    cost_model       how long an activity would take on an H100
    replay           when each would run, given its stream and what it waits for
    measure, report  one job's figures, and its table
"""
