import json
import re
from collections import Counter

from uniperceiver.report.history import confusion_section, read_history
from uniperceiver.report.inspection import write_report


def cells(page):
    return dict(re.findall(r'title="([^"]* as [^"]*): (\d+)"', page))


def test_a_runs_report_counts_each_confusion(tmp_path):
    pairs = [("<cat>", "<cat>")] * 3 + [("<cat>", "dog"), ("dog", "dog")]
    (tmp_path / "predictions").mkdir()
    (tmp_path / "predictions/pets.json").write_text(json.dumps([{"reference": a, "label": b} for a, b in pairs]))
    (tmp_path / "eval.json").write_text(json.dumps({"pets": {"balanced_accuracy": 87.5, "recall/dog": 100.0}}))
    (tmp_path / "config.yaml").write_text("SEED: 0")
    write_report(tmp_path / "r.html", "Pets", None, read_history(tmp_path))
    page, cat = (tmp_path / "r.html").read_text(), "&lt;cat&gt;"
    assert cells(page) == {f"{cat} as {cat}": "3", f"{cat} as dog": "1", f"dog as {cat}": "0", "dog as dog": "1"}
    assert f"75% {cat}" in page and "balanced_accuracy" in page and "recall/dog" not in page


def test_of_many_classes_the_most_confused_are_shown():
    counts = Counter({(f"c{n}", f"c{n}"): 5 for n in range(100)} | {("c98", "c99"): 4})
    page = "".join(confusion_section({"many": counts}))
    assert cells(page)["c98 as c99"] == "4" and len(cells(page)) == 20 * 21 and "20 most confused of 100" in page
