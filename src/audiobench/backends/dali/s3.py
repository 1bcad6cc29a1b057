"""Whether DALI's own S3 client reads what ours has listed. The two are configured apart."""

import os
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from nvidia import dali
from nvidia.dali import fn

from audiobench.corpus.storage import remote


@cache
def s3_obstacle(url: str) -> str | None:
    """Say what DALI's readers cannot do with this object, if anything."""
    if not remote.is_plain(url):  # it would read the object that is named by the part before a ? or #
        return "read an S3 key that holds ?, # or //"
    # DALI knows one way to name another endpoint, and must not take the user's keys to AWS in its place.
    endpoint = remote.s3_endpoint(url).rstrip("/")
    told = os.environ.get("AWS_ENDPOINT_URL", "").rstrip("/")
    if endpoint != told and (told or not re.search(r"//s3[\w.-]*\.amazonaws\.com(\.cn)?$", endpoint)):
        return "reach an S3 endpoint that AWS_ENDPOINT_URL does not name"
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        index = Path(scratch, "first-byte.idx")
        index.write_text("v1.2 1\nbyte 0 1 first\n")
        pipeline = dali.Pipeline(batch_size=1, num_threads=1, device_id=None, prefetch_queue_depth=1)
        with pipeline:
            pipeline.set_outputs(fn.readers.webdataset(paths=[url], index_paths=[str(index)], ext=["byte"]))
        try:
            pipeline.run()
        except RuntimeError:
            return f"read {url} with the credentials and certificates that they find"
    return None
