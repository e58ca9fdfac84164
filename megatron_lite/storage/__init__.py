"""Files in a local folder or an object store, behind one set of functions.

    folder = storage.locate("s3://bucket/run")  # or "runs/first"
    storage.put(folder / "note.txt", b"high tide")
    storage.read(folder / "note.txt", 5, 4)  # b"tide"

Every failure is an `OSError` with a `strerror`. Only an absent file is a `FileNotFoundError`: a store that cannot be
reached, or a bucket that does not exist, never looks empty. There is no rename, since a store has none.

This package is internal, so it has no `__all__`.
"""

from megatron_lite.storage.local import make_folder as make_folder
from megatron_lite.storage.local import sync_folder as sync_folder
from megatron_lite.storage.location import CHECK_THE_STORE as CHECK_THE_STORE
from megatron_lite.storage.location import Location as Location
from megatron_lite.storage.location import SpecialFileError as SpecialFileError
from megatron_lite.storage.location import StoreError as StoreError
from megatron_lite.storage.location import StrLocation as StrLocation
from megatron_lite.storage.location import Url as Url
from megatron_lite.storage.location import locate as locate
from megatron_lite.storage.operations import check_writable as check_writable
from megatron_lite.storage.operations import copy as copy
from megatron_lite.storage.operations import copy_files as copy_files
from megatron_lite.storage.operations import copy_tree as copy_tree
from megatron_lite.storage.operations import create as create
from megatron_lite.storage.operations import delete as delete
from megatron_lite.storage.operations import delete_tree as delete_tree
from megatron_lite.storage.operations import exists as exists
from megatron_lite.storage.operations import files as files
from megatron_lite.storage.operations import is_folder as is_folder
from megatron_lite.storage.operations import is_probe as is_probe
from megatron_lite.storage.operations import names as names
from megatron_lite.storage.operations import open_stream as open_stream
from megatron_lite.storage.operations import put as put
from megatron_lite.storage.operations import read as read
from megatron_lite.storage.operations import reading as reading
from megatron_lite.storage.operations import size as size
from megatron_lite.storage.read_ahead import ReadAhead as ReadAhead
