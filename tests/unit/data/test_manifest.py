from evseg.data.cases import Case
from evseg.data.manifest import create_manifest, get_known_roles, hash_labels, load_split_manifest
from evseg.data.split import Split
from evseg.utils.files import write_json


def create_case(name, **fields):
    return Case(name, (), fingerprint=f"hash_{name}", **fields)


def test_manifest_extends_its_stored_parent(tmp_path):
    write_json(tmp_path / "split.json", create_manifest(Split(train=[create_case("a")], test=[create_case("b")])))
    split = Split(train=[create_case("c"), create_case("a")], review=[create_case("d")])
    manifest = create_manifest(split, load_split_manifest(tmp_path))
    assert (manifest["train"], manifest["review"], manifest["test"]) == (["a", "c"], ["d"], ["b"])
    assert manifest["fingerprints"] == {"hash_a": "train", "hash_b": "test", "hash_c": "train", "hash_d": "review"}


def test_label_digest_depends_on_mask_roi_and_class_index(tmp_path):
    for name, content in (("first.png", b"1"), ("copy.png", b"1"), ("second.png", b"2")):
        (tmp_path / name).write_bytes(content)
    cases = [
        create_case("a", label=tmp_path / "first.png"),
        create_case("a", label=tmp_path / "second.png"),
        create_case("a", label=tmp_path / "first.png", roi=tmp_path / "second.png"),
        create_case("a", class_index=0),
        create_case("a", class_index=1),
    ]
    assert len({hash_labels([case]) for case in cases}) == len(cases)
    assert hash_labels([create_case("b", label=tmp_path / "copy.png")]) == hash_labels(cases[:1])


def test_new_case_inherits_its_patients_role():
    cases = [create_case(name, patient=patient) for name, patient in zip("abcd", "pppq", strict=True)]
    patient_manifest = create_manifest(Split(train=cases[:1]))
    image_manifest = create_manifest(Split(train=cases[:1], test=cases[1:2], properties={"by_patient": False}))
    assert [role.effective for role in get_known_roles(cases, patient_manifest)] == ["train", "train", "train", None]
    assert [role.effective for role in get_known_roles(cases, image_manifest)] == ["train", "test", "train", None]
