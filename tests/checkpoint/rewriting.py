"""Rewrites a saved checkpoint: as version 1, or with a changed index whose checksums are right."""

import json
import zlib

from megatron_lite.checkpoint import Checkpoint, manifest
from megatron_lite.checkpoint.chunks import DTYPE_NAMES, checksum


def as_version_1(folder):
    """The tensor files of the two versions are alike."""
    old = Checkpoint(folder)
    files = {
        name: {"size": file.size, "header_size": file.checked, "checksum": file.checksum}
        for name, file in old.files.items()
    }
    extras = {name: {"size": file.size, "checksum": file.checksum} for name, file in old.extras.items()}
    tensors = {
        name: {
            "shape": info.shape,
            "dtype": DTYPE_NAMES[info.dtype],
            "chunks": [[c.file, c.offset, c.box.start, c.box.stop, c.checksum] for c in info.chunks],
        }
        for name, info in old.tensors.items()
    }
    (folder / "manifest.json").write_bytes(manifest.encode(old.iteration, old.metadata, files, extras, tensors))
    for path in folder.glob("*.bin"):
        path.unlink()
    return folder


class FirstPart:
    """The first part of an index, as its inflated `page`, its `tables` and its `file_list`."""

    def __init__(self, folder):
        self._folder = folder
        self._manifest = (folder / "manifest.json").read_text()
        entry = json.loads(self._manifest)["index"]["index_00000.bin"]
        catalog, part = (folder / "catalog.bin").read_bytes(), (folder / "index_00000.bin").read_bytes()
        self._other_pages = catalog[entry["page_size"] :]
        self.page = zlib.decompress(catalog[: entry["page_size"]])
        self.tables, self.file_list = part[: entry["tables_size"]], part[entry["tables_size"] :]

    def rewrite(self, page=None, tables=None, file_list=None):
        """With every checksum made right, so that the other checks must act."""
        if tables is not None:
            fields, start = json.loads(self.page), 0
            fields["checksums"] = ""
            for kind, rows in zip(fields["kind"], fields["rows"], strict=True):
                size = rows * (32 + 16 * len(fields["kinds"][kind]["shape"]))
                fields["checksums"] += checksum(tables[start : start + size])
                start += size
            page = json.dumps(fields).encode()
        page = zlib.compress(self.page if page is None else page)
        tables = self.tables if tables is None else tables
        file_list = self.file_list if file_list is None else file_list
        document = json.loads(self._manifest) | {"checksum": None}
        document["index"]["index_00000.bin"] |= {
            "tables_size": len(tables),
            "list_size": len(file_list),
            "list_checksum": checksum(file_list),
            "page_size": len(page),
            "page_checksum": checksum(page),
        }
        (self._folder / "manifest.json").write_text(json.dumps(document))
        (self._folder / "catalog.bin").write_bytes(page + self._other_pages)
        (self._folder / "index_00000.bin").write_bytes(tables + file_list)
