"""``split.json``: which cases and patients a bundle has used, and in which role."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evseg.data.cases import Case
from evseg.data.fingerprints import DIGEST_LENGTH
from evseg.io.paths import list_data_files
from evseg.utils.files import read_json

if TYPE_CHECKING:
    from evseg.data.split import Split

MANIFEST_PATH = Path("split.json")
ROLES = ("train", "validation", "review", "test")
"""In order of precedence: an image or a patient that has several roles counts as having the first."""

Manifest = dict[str, Any]
"""Case names under each role, and these keys, of which only the first is always present:

- ``fingerprints``, ``normalized_fingerprints``: the role of each image.
- ``patients``: the role of each patient, by the hash of its id and ``patient_salt``.
- ``masks``, ``classes``: digests of the labels.
- ``by_patient``: whether the split kept each patient in one role.
- ``is_truncated``: whether ``class_counts`` omitted training images.
- ``model_labeled``, ``omitted``: the names of the model-labelled cases that were trained on, and that were not.
"""

_INHERITED_KEYS = ("by_patient", "is_truncated")
_HASH_ITERATIONS = 4096
_GLAS_NAME_PATTERN = re.compile(r"(train|testA|testB)_\d+")


class KnownRole(NamedTuple):
    """
    Attributes:
        image: the role that the bundle records for the case's pixels.
        effective: the first of that role and the roles of the case's patient.
    """

    image: str | None
    effective: str | None


def load_split_manifest(bundle_root: Path | str | None) -> Manifest | None:
    return None if bundle_root is None else read_json(Path(bundle_root) / MANIFEST_PATH)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def hash_labels(cases: Sequence[Case]) -> str:
    """Return a digest of the mask files or class indices, so that training on corrected labels is a different run."""
    digest = hashlib.sha256()
    for case in cases:
        if case.label is None:
            digest.update(f"{case.class_index},".encode())
        for mask_path in filter(None, (case.label, case.roi)):
            for path in (mask_path, *list_data_files(mask_path)):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def hash_classes(cases: Sequence[Case]) -> str:
    """Return a digest of every image of a classification dataset, with its class and its declared split."""
    return _hash_text(ascii(sorted((case.fingerprint, case.class_index, case.split) for case in cases)))


@cache
def hash_patient(patient: str, salt: str) -> str:
    """The hash is iterated because patient ids are short enough to be guessed."""
    digest = hashlib.pbkdf2_hmac("sha256", patient.encode(errors="backslashreplace"), salt.encode(), _HASH_ITERATIONS)
    return digest.hex()[:DIGEST_LENGTH]


def has_glas_name(case: Case) -> bool:
    """Return whether ``case`` is named like those of GlaS, whose official split shares patients."""
    return bool(_GLAS_NAME_PATTERN.fullmatch(case.name))


def get_first_role(roles: Iterable[str | None]) -> str | None:
    return min(filter(None, roles), key=ROLES.index, default=None)


def _merge_roles(items: Iterable[tuple[Any, str | None]]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for key, role in items:
        if key and role:
            roles[key] = min(roles.get(key, role), role, key=ROLES.index)
    return roles


def create_manifest(split: Split, parent_manifest: Manifest | None = None) -> Manifest:
    """Return the manifest of ``split``, merged with that of the bundle from which the new bundle derives."""
    parent = parent_manifest or {}
    manifest: Manifest = {
        role: list(dict.fromkeys([*parent.get(role, ()), *(case.name for case in split[role])])) for role in ROLES
    }
    items = [(case, role) for role in ROLES for case in split[role]]

    def add_roles(key: str, new_items: Iterable[tuple[str | None, str]]) -> None:
        if roles := _merge_roles([*parent.get(key, {}).items(), *new_items]):
            manifest[key] = roles

    manifest["fingerprints"] = {}
    add_roles("fingerprints", ((case.fingerprint, role) for case, role in items))
    add_roles("normalized_fingerprints", ((case.normalized_fingerprint, role) for case, role in items))
    # The salt is unique to the dataset and not random, so that a repeated run writes the same file.
    salt = parent.get("patient_salt") or _hash_text("".join(sorted(manifest["fingerprints"])))
    add_roles("patients", ((hash_patient(case.patient, salt), role) for case, role in items if case.patient))
    if "patients" in manifest:
        manifest["patient_salt"] = salt
    inherited = {key: parent[key] for key in _INHERITED_KEYS if key in parent}
    return manifest | {"masks": hash_labels(split.get_cases())} | inherited | split.properties


def get_known_roles(cases: Sequence[Case], manifest: Manifest | None) -> list[KnownRole]:
    """Return each case's role in a bundle. A patient is known by its hash, or by its known images among ``cases``.

    A split that shares patients by design keeps its roles, including the test cases that its layout declares.
    """
    manifest = manifest or {}
    stored_roles = _merge_roles(
        item for key in ("fingerprints", "normalized_fingerprints") for item in manifest.get(key, {}).items()
    )
    image_roles = [get_first_role(map(stored_roles.get, case.get_fingerprints())) for case in cases]
    patient_roles = _merge_roles(zip((case.patient for case in cases), image_roles, strict=True))
    known_roles = []
    for case, image_role in zip(cases, image_roles, strict=True):
        roles = [image_role]
        shares_patients = not manifest.get("by_patient", not has_glas_name(case))
        if not (shares_patients and (image_role or case.split == "test")):
            roles.append(patient_roles.get(case.patient or ""))
            for key in filter(None, (case.patient, case.patient_alias)) if "patients" in manifest else ():
                roles.append(manifest["patients"].get(hash_patient(key, manifest["patient_salt"])))
        known_roles.append(KnownRole(image_role, get_first_role(roles)))
    return known_roles
