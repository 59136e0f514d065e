"""Images in tar and zip files, including WebDataset shards."""

import os
import re
import struct
import tarfile
import zipfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from selfsup.datasets.io.decode import ALL_IMAGE_SUFFIXES, MAX_FILE_BYTES
from selfsup.datasets.sources.archive_paths import COMPRESSED_TAR
from selfsup.datasets.sources.class_names import (
    IMAGE_FOLDERS,
    split_role,
    splits_among,
    why_not_classes,
)
from selfsup.datasets.sources.folder import MASK_FILE, MASK_FOLDER, is_hidden
from selfsup.datasets.sources.packed import PackedImages, Root
from selfsup.errors import Unreadable, UserError
from selfsup.registry import DATASETS

_PLAIN = -1  # in place of a zip member's compression method
_ZIP_HEADER = struct.Struct('<26xHH')  # the lengths of the name and the extra field
_MASK_FIELD = re.compile(r'\.(mask|seg|gt|label|depth)\.\w+$', re.IGNORECASE)
_Members = dict[str, tuple[int, int, int]]  # offset, size and method, by name


@DATASETS.register_module()
class ImageArchives(PackedImages):
    """The images in tar or zip files, read in place.

    Labels come from WebDataset's `.cls` members, or else from class folders.
    """

    def __init__(self, root: Root, short_side: int | None = None) -> None:
        self._label_ids: dict[str, int] = {}
        self._cls_labels = array('i')
        super().__init__(root, short_side)
        if self.unlabelled_because:
            return
        if len(self._cls_labels) == len(self):
            self.set_classes(list(self._label_ids), self._cls_labels)
        elif self._cls_labels:
            self.unlabelled_because = 'Only some of its images have a .cls file.'
        else:
            self._label_by_folder()

    def scan(self, number: int) -> Iterator[tuple[str, Sequence[int]]]:
        file = self.files[number]
        listed = _zip_members if file.suffix.lower() == '.zip' else _tar_members
        members = {
            name: place
            for name, place in sorted(listed(file).items())
            if not self.inner or name.startswith(f'{self.inner}/')
            if not any(map(is_hidden, name.split('/')))
        }
        masks = _masks_among(members)
        for name, place in members.items():
            if name in masks or not name.lower().endswith(ALL_IMAGE_SUFFIXES):
                if not name.endswith('.cls'):
                    kind = 'masks' if name in masks else Path(name).suffix.lower()
                    self.skipped_files[kind or 'suffixless'] += 1
                continue
            # WebDataset's key ends at the first dot of the file name.
            keys = re.sub(r'\.[^/]*$', '', name), name.rpartition('.')[0]
            if label := next(
                filter(None, (members.get(f'{k}.cls') for k in keys)), None
            ):
                text = self._read(name, number, *label).decode(errors='replace').strip()
                ids = self._label_ids
                if text not in ('', '-1'):
                    self._cls_labels.append(ids.setdefault(text, len(ids)))
            yield name, place

    def _label_by_folder(self) -> None:
        """Use the folders as classes, below those that all images share."""
        folders: dict[str, int] = {}
        ids = array('i')
        skipped = [len(str(file.relative_to(self.root))) for file in self.files]
        for index, number in enumerate(self.places[:, 0].tolist()):
            folder = self.names[index][skipped[number] :].rpartition('/')[0] or '/'
            ids.append(folders.setdefault(folder, len(folders)))
        shared = os.path.commonpath(list(folders)).rstrip('/')
        names = [folder[len(shared) + 1 :].partition('/')[0] for folder in folders]
        where, distinct = f'{self.files[0]}{shared}', sorted(set(names))
        if len(self.files) == 1:
            splits = splits_among(distinct)
            self.splits = {str(split_role(name)): f'{where}/{name}' for name in splits}
        self.unlabelled_because = why_not_classes(distinct, where)
        if len(distinct) > 1 and all(names) and not self.unlabelled_because:
            self.set_classes(names, ids)

    def encoded(self, index: int, path: str) -> bytes:
        return self._read(path, *self.places[index].tolist())

    def _read(
        self, name: str, number: int, start: int, size: int, method: int
    ) -> bytes:
        if size > MAX_FILE_BYTES:
            raise Unreadable(f'{name} is larger than 2 GB. Cut it into tiles.')
        if method == _PLAIN:
            return self.reader.read(number, start, size, name)
        try:
            header = self.reader.read(number, start, _ZIP_HEADER.size, name)
            start += len(header) + sum(_ZIP_HEADER.unpack(header))
            data = self.reader.read(number, start, size, name)
            if method == zipfile.ZIP_STORED:
                return data
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, MAX_FILE_BYTES)
        except (struct.error, zlib.error) as error:
            raise Unreadable(f'{name} is damaged.') from error


def _masks_among(names: _Members) -> set[str]:
    """Return the members that are annotations, by the rules of `ImageFolder`."""
    stems = {name.rpartition('.')[0] for name in names}
    beside_images = {
        name[: match.start()]
        for name in names
        for match in re.finditer('[^/]+(?=/)', name)
        if match[0].lower() in IMAGE_FOLDERS
    }

    def is_mask(name: str) -> bool:
        if match := MASK_FILE.search(name) or _MASK_FIELD.search(name):
            return name[: match.start()] in stems
        return any(
            name[: match.start()] in beside_images and MASK_FOLDER.fullmatch(match[0])
            for match in re.finditer('[^/]+/', name)
        )

    return set(filter(is_mask, names))


def _tar_members(file: Path) -> _Members:
    if file.name.lower().endswith(COMPRESSED_TAR):
        raise UserError(
            f'{file} is compressed as a whole, so its images cannot be read in random '
            'order. Unpack it, or decompress it to a .tar file.'
        )
    members: _Members = {}
    try:
        with tarfile.open(file, 'r:') as archive:
            for each in archive:
                name = each.name.removeprefix('./')
                if each.isfile():
                    if name in members:
                        raise tarfile.TarError(f'it has {name} twice')
                    members[name] = each.offset_data, each.size, _PLAIN
                elif each.islnk() and (same := each.linkname.removeprefix('./')):
                    members[name] = members[same]
            # tarfile takes a cut or damaged header for the end of the archive.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.TarError('it has no end marker')
    except (KeyError, tarfile.TarError) as error:
        raise UserError(
            f'{file} is truncated or is not a tar file: {error}.'
        ) from error
    return members


def _zip_members(file: Path) -> _Members:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = [each for each in archive.infolist() if not each.is_dir()]
    except zipfile.BadZipFile as error:
        raise UserError(f'{file} is truncated or is not a zip file.') from error
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
    if any(each.flag_bits & 1 or each.compress_type not in methods for each in entries):
        raise UserError(
            f'{file} is encrypted, or is not compressed with Deflate. Unpack it.'
        )
    return {
        _zip_name(each): (each.header_offset, each.compress_size, each.compress_type)
        for each in entries
    }


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Return the name that `unzip` gives: macOS writes UTF-8 without declaring it."""
    declared = entry.flag_bits & 0x800 or entry.filename != entry.orig_filename
    name = entry.filename if declared else os.fsdecode(entry.filename.encode('cp437'))
    return name.replace('\\', '/').removeprefix('./')
