import json
from datetime import date
from decimal import Decimal

import ledger
import pytest


@pytest.fixture
def entries(tmp_path):
    path = tmp_path / "ledger.csv"
    path.write_text(
        '2024-01-05,cash,"1,200.50"\n2024-02-01,rent,-800\n2024-03-09,cash,-0.50\n'
    )
    return ledger.read(path)


@pytest.mark.parametrize(
    "text, value",
    [("0", "0"), ("-12", "-12"), ("3.10", "3.1"), ("1,000", "1000"), ("1000", "1000")],
)
def test_amounts_are_parsed(text, value):
    assert ledger.parse_amount(text) == Decimal(value)


@pytest.mark.parametrize("text", ["", "ten", "1.5", "1,00", "--1"])
def test_bad_amounts_are_refused(text):
    with pytest.raises(ValueError, match="no amount"):
        ledger.parse_amount(text)


@pytest.mark.parametrize(
    "month, accounts", [(1, {"cash"}), (2, {"cash", "rent"}), (3, {"cash", "rent"})]
)
def test_later_entries_are_left_out(entries, month, accounts):
    assert set(ledger.balances(entries, until=date(2024, month, 28))) == accounts


def test_the_report_is_json(entries, capsys):
    ledger.report(entries)
    assert json.loads(capsys.readouterr().out) == {"cash": "1200.00", "rent": "-800"}


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        ledger.read(tmp_path / "missing.csv")
