from tools import generate_operator_docs


def test_the_page_is_current():
    written = generate_operator_docs.PATH.read_text(encoding="utf-8")
    assert written == generate_operator_docs.page(), "run python -m tools.generate_operator_docs"
