import json
import os

from checkpoint import FORMAT, _checksum_of_manifest, _write_file, fsync


def _commit(draft, final, manifest, attachments):
    for name in attachments or {}:
        manifest["files"][name] = _write_file(draft / name, [attachments[name]])
    manifest["format"] = FORMAT
    manifest["crc32"] = _checksum_of_manifest(manifest)
    with open(draft / "manifest.json", "w") as file:
        json.dump(manifest, file)
        file.flush()
        os.fsync(file)
    fsync(draft)
    fsync(final.parent.parent)
    draft.replace(final)
    fsync(final.parent)
