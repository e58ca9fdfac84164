"""Imported once by the process that every worker of `benchmarks.faults` is forked from. It makes a start cheap.

Only code and the S3 client's description of its own API are loaded here. No run's state is.
"""

import contextlib
import gc
import importlib

from megatron_lite.config import parse_job

for module in (
    "megatron_lite.training",
    "megatron_lite.cli.train",
    "benchmarks.fault_points",
    "benchmarks.store_servers",
    "torch._dynamo",
):
    importlib.import_module(module)
parse_job([])  # It looks through every installed package for plug-ins, once.

with contextlib.suppress(ImportError):
    import aiobotocore.session
    import fsspec.config
    import s3fs  # noqa: F401

    # A session reads the endpoint and the credentials only when it makes its first client.
    session = aiobotocore.session.AioSession()
    loader = session.get_component("data_loader")
    for name in ("endpoints", "partitions", "sdk-default-configuration", "_retry"):
        loader.load_data(name)
    for kind in ("service-2", "endpoint-rule-set-1"):
        loader.load_service_model("s3", kind, api_version=None)
    fsspec.config.conf["s3"] = {"session": session}

gc.freeze()  # Otherwise each worker's first collection would copy every page of the heap.
gc.set_threshold(100_000)
