import pytest

from kvlab.tasks.endings import line_has_ended
from kvlab.tasks.matching import holds, holds_for_good

RIGHT = {
    "500": [
        "It is 500.",
        "(500)",
        "$500",
        "500.0",
        "x=500, y",
        "400-500",
        "- 500",
        "**500**",
        "是500元",
        "5e2",
        "1,500,2 500",
        "500kg",
        "五百即५००",
        "\u0665\u0660\u0660",
        "答案是3\uff0c500是错的",
    ],
    "1250": ["1,250", "1,250.00 kr", "1 250", "1\u202f250", "1'250", "1{,}250", "1.250,00 €"],
    "100000": ["₹1,00,000"],
    "3.14": ["3,14"],
    "3, 14": ["(3,14)"],
    "5 km": ["5km"],
    "2024": ["2024-12-31"],
    "2024-12-31": ["2024-12-31T10:00"],
    "Oslo\u200b": ["Oslo"],
    "1/2": ["½"],
    "インド": ["インドです"],
    "三": ["有三个"],
    "ภาษาไทย": ["คือภาษาไทยครับ"],
    "ភ្នំពេញ": ["គឺភ្នំពេញ។"],
    "كتب": ["كَتَبَ"],
    "1,250": ["1250"],
    "-5": ["It is -5", "\u22125", "\u20115", "-$5", "-₹5"],
    "0.00001": ["0.00001", "1e-05", ".00001"],
    "2": ["2. That is all", "1. Add one.\n2. Get 2.", "1,2,3", "1. One and one is 2. Done"],
    "1": ["1. Paris"],
    "valid": ["Valid!", "_valid_"],
    "New York": ["new\nyork's"],
    "007": ["agent 007"],
    "7:40": ["at 7:40."],
    "서울": ["서울입니다"],
}
WRONG = {
    "500": ["1500", "5000", "-500", "500.5", "0.500", "1,500", "500,000", "A500", "500a", "500e3", "0500", "1.2.500"],
    "5": ["-5", "-$5", ".5", "5.5.1", "1/5", "4:5", "5k", "5万", "5 000", "5,5", "2024-1-5", "5²", "10^5", "5\u066b5"],
    "250": ["1 250", "1\xa0250", "1'250", "0,250", "1٬250"],
    "\u200b": ["a"],
    "102": ["10²"],
    "インド": ["インドネシア"],
    "三": ["十三"],
    "ปี": ["ปี่"],
    "-5": ["5", "3-5", "-55"],
    "2": ["1. Add.\n2. Carry.\nIt is 7.", "So: 1) Add. 2) Carry.", "**Step 2:** carry", "**1.** a\n**2.** b"],
    "3": ["1、加\n2、减\n3、乘", "1.Add\n2.Carry\n3.Stop", "(1) add (2) carry (3) stop", "Step 3 - go", "# Step 3\ngo"],
    "1": ["1. Add.\n2. Carry."],
    "valid": ["invalid", "validity", "is_valid"],
    "no": ["I know", "not"],
    "can": ["can't"],
    "007": ["7"],
    "A": ["a dog", "An owl"],
    "कम": ["कमी"],
}


@pytest.mark.parametrize(("texts", "found"), [(RIGHT, True), (WRONG, False)])
def test_an_answer_is_found_as_whole_words_and_numbers(texts, found):
    assert [(answer, text) for answer in texts for text in texts[answer] if holds(text, answer) != found] == []


def test_no_beginning_of_a_wrong_reply_is_right_for_good():
    starts = [(answer, text[:end]) for answer in WRONG for text in WRONG[answer] for end in range(len(text) + 1)]
    assert [(answer, start) for answer, start in starts if holds_for_good(start, answer)] == []
    assert holds_for_good("It is 500. ", "500") and holds_for_good("500 and", "500")


def test_a_plain_reply_ends_with_the_line_of_its_answer():
    assert all(line_has_ended(text, ["a"]) for text in (" 7\n", "\n\nIt is 7.\nQ", "1. a\nIt is 7.\n", "{\n}\n\n"))
    assert not any(line_has_ended(text, ["a"]) for text in (" 7", "\n\n", "It is:\n\n", "1. a\n2. b\n", "{\n1\n"))
    assert [line_has_ended(text, ["a\nb"]) for text in ("a\n", "a\nc\n")] == [False, True]
