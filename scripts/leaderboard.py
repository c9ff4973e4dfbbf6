"""Publish cards in results/cards, and renew the leaderboard's figure and tables from all that lie there.

python scripts/leaderboard.py [FOLDER...]     # each FOLDER is the out= of a suite, named as its card is to be
"""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import kvlab
from kvlab.errors import require
from kvlab.results.folders import Folders
from kvlab.results.report.card import card_page
from kvlab.results.report.leaderboard import leaderboard_page
from kvlab.results.report.plots.style import encode
from kvlab.results.tables import write_table

RESULTS = Path(__file__).parents[1] / "results"


def publish_card(source: Path) -> None:
    """Keep what paired comparisons need: the answers, and each token's KL."""
    found = kvlab.load(source).cards
    require(len(found) == 1, f"{source} holds {len(found)} cards, and a published folder holds one.")
    folders, target = Folders([source]), RESULTS / "cards" / source.name
    tokens = folders.read("tokens", ["window", "position", "token_id", "kl"])
    tokens = tokens.set_column(4, "kl", pc.cast(tokens["kl"], pa.float32()))
    tables = {"tokens": tokens, "tasks": folders.read("tasks"), "summary": folders.read("summary")}
    for name, table in tables.items():
        write_table(target / f"{name}.parquet", table.schema, [table], list(tables) if name == "summary" else ())
    [card] = kvlab.load(target).cards
    (target / "card.md").write_text(card_page(card).markdown(), encoding="utf-8")


def renew_leaderboard() -> None:
    """The page's tables stand last, under their own heading. The text above them is left as it is."""
    results, page = kvlab.load(*sorted((RESULTS / "cards").iterdir())), RESULTS / "leaderboard.md"
    tables = leaderboard_page(results.cards).markdown(level=2)
    text = page.read_text(encoding="utf-8").partition(tables.splitlines()[0])[0]
    page.write_text(text + tables, encoding="utf-8")
    (RESULTS / "leaderboard.png").write_bytes(encode(results.plot("leaderboard"), "png"))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        publish_card(Path(folder))
    renew_leaderboard()
