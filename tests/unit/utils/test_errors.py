import pytest
from monai.transforms import Compose

from evseg.utils.errors import UserError, check_choice, format_user_error, raise_user_errors, require_extra


def apply_failing_transform(error):
    def raise_error(data):
        raise error

    Compose([raise_error])({})


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (UserError("First problem.", "Second problem."), "evseg: First problem.\nevseg: Second problem."),
        (OSError("disk failure"), "evseg: disk failure."),
        (TypeError("unexpected keyword argument 'scal'"), None),
    ],
)
def test_only_user_errors_are_formatted(error, expected_message):
    with pytest.raises(RuntimeError) as wrapped:
        apply_failing_transform(error)
    assert format_user_error(wrapped.value) == format_user_error(error) == expected_message


@pytest.mark.parametrize(("error", "expected_type"), [(UserError("problem"), UserError), (KeyError(), RuntimeError)])
def test_only_user_errors_are_unwrapped(error, expected_type):
    with pytest.raises(expected_type), raise_user_errors():
        apply_failing_transform(error)


def test_invalid_choice_error_lists_the_choices():
    check_choice("mode", "a", ("a", "b"))
    with pytest.raises(UserError, match="mode must be one of a, b; got 'c'"):
        check_choice("mode", "c", ("a", "b"))


def test_import_error_becomes_install_command():
    with pytest.raises(UserError, match="pip install pydicom"), require_extra("dicom"):
        raise ModuleNotFoundError("pydicom")
