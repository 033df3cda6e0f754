import pytest

from evseg.data.layouts import find_labeled_cases
from evseg.data.patients import normalize_patient_id
from evseg.utils.errors import UserError

EXPECTED_PATIENTS = ["p0", "p0", "p1", "p1", "p2", "p2"]
CASE_ROW = "images/{name}.png,labels/{name}.png,{patient}"


@pytest.fixture
def write_table(tmp_path):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
        for index in range(6):
            (tmp_path / directory / f"{index:03}.png").touch()

    def write(header, row, row_count=6):
        rows = [row.format(name=f"{index:03}", index=index, patient=f"P{index // 2}") for index in range(row_count)]
        (tmp_path / "table.csv").write_text("\n".join([header, *rows]), encoding="utf-8")

    return write


def get_patients(root, **options):
    return [case.patient for case in find_labeled_cases(root, **options)]


@pytest.mark.parametrize("heading", ["patient_name", "Patient No", "MRN", "subject", "Patienten-ID", "participant_id"])
def test_patient_headings(heading, write_table, tmp_path):
    write_table(f"image,label,{heading}", CASE_ROW)
    assert get_patients(tmp_path) == EXPECTED_PATIENTS


def test_id_has_priority_over_name(write_table, tmp_path):
    write_table("image,label,MRN,patient_name,patient_age", CASE_ROW + ",Smith,{index}")
    assert get_patients(tmp_path) == EXPECTED_PATIENTS


@pytest.mark.parametrize("heading", ["study_id", "SlideID", "Accession No."])
def test_unknown_id_with_repeated_values_requires_the_option(heading, write_table, tmp_path):
    write_table(f"image,label,{heading},notes", CASE_ROW)
    with pytest.raises(UserError, match=f"Ignored columns: '{heading}', 'notes'.*--patient_column"):
        get_patients(tmp_path)
    assert get_patients(tmp_path, patient_column=heading.lower()) == EXPECTED_PATIENTS
    assert get_patients(tmp_path, patient_column="none") == [None] * 6
    with pytest.raises(UserError, match="has no column 'other'"):
        get_patients(tmp_path, patient_column="other")


@pytest.mark.parametrize(("header", "row"), [("image,label", CASE_ROW), ("file", "{name}.png,{patient}")])
def test_other_columns_are_listed(header, row, write_table, tmp_path, log_messages):
    write_table(f"{header},\u60a3\u8005", row)
    assert get_patients(tmp_path) == [None] * 6
    assert "Ignored columns: '\u60a3\u8005'. Name the patient column with --patient_column" in log_messages[0]
    assert get_patients(tmp_path, patient_column="\u60a3\u8005") == EXPECTED_PATIENTS


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("scan,annotation,subject", CASE_ROW),
        ("Cohort A\nfilename;MRN", "C:\\data\\{name}.png;{patient}"),
        ("case,patient", "{index},{patient}"),
        ("image,label,patient", "{name}.png,benign,{patient}"),
    ],
)
def test_patients_are_read_from_a_table_beside_the_directories(header, row, write_table, tmp_path):
    write_table(header, row)
    assert get_patients(tmp_path) == EXPECTED_PATIENTS


def test_case_that_the_table_omits_is_a_problem(write_table, tmp_path):
    write_table("file,patient", "{name},{patient}", row_count=5)
    *listed, omitted = find_labeled_cases(tmp_path)
    assert not any(case.problem for case in listed)
    assert "005.png: has 0 patients" in omitted.problem


def test_unrelated_table_is_logged(write_table, tmp_path, log_messages):
    write_table("colour,meaning", "red,tumour")
    assert get_patients(tmp_path) == [None] * 6
    assert "table.csv" in log_messages[0]


@pytest.mark.parametrize("text", ["01200", "1200.0", "1,200", "1.200", "1\u00a0200", "1.200e+03"])
def test_number_formats_give_one_id(text):
    assert normalize_patient_id(text) == "1200"


def test_id_that_a_spreadsheet_rounded_is_rejected(write_table, tmp_path):
    write_table("image,label,MRN", CASE_ROW.replace("{patient}", "1.2345{index}E+11"))
    with pytest.raises(UserError, match=r"line 2: patient '1.23450E\+11' has lost digits"):
        get_patients(tmp_path)


def test_decomposed_accents_in_a_table_match_the_file(tmp_path):
    (tmp_path / "\u00e9.png").touch()
    (tmp_path / "cases.csv").write_text("image,label\ne\u0301.png,e\u0301.png", encoding="utf-8")
    assert find_labeled_cases(tmp_path)[0].problem is None


def test_case_that_grade_csv_omits_is_logged(tmp_path, log_messages):
    for name in ("train_1.bmp", "train_1_anno.bmp"):
        (tmp_path / name).touch()
    (tmp_path / "Grade.csv").write_text("name,patient ID\ntrain_2,4")
    assert get_patients(tmp_path) == [None]
    assert "Grade.csv gives no patient for 1 cases, such as train_1." in log_messages
