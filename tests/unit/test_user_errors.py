from evseg.utils.errors import UserError, format_user_error


def test_each_kind_of_problem_has_at_most_ten_lines():
    unpaired = [f"Ground Truth/case {index}.png: has no image. Add one." for index in range(392)]
    unreadable = [f"{index}.png: cannot be read (error {'x' * index}). Remove it." for index in range(10)]
    rows = [f"cases.csv: line {index}: label '{'x' * index}' is not a file." for index in range(11)]
    lines = format_user_error(UserError(*unpaired, "a.png: has no mask. Add one.", *unreadable, *rows)).splitlines()
    expected = [
        *unpaired[:9],
        "... and 383 more of this kind.",
        "a.png: has no mask. Add one.",
        *unreadable,
        *rows[:9],
        "... and 2 more of this kind.",
    ]
    assert lines == [f"evseg: {line}" for line in expected]
