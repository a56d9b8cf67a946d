from tools.generate import ROOT, generated


def test_the_generated_files_are_current():
    stale = [path for path, text in generated().items() if (ROOT / path).read_text() != text]
    assert stale == [], "run `make generate`"
