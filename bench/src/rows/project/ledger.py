"""A small ledger: the project whose tests the benchmark's pytest row runs."""

import csv
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

AMOUNT = re.compile(r"-?\d{1,3}(,?\d{3})*(\.\d\d)?")


@dataclass(frozen=True)
class Entry:
    day: date
    account: str
    amount: Decimal


def parse_amount(text):
    if not AMOUNT.fullmatch(text):
        raise ValueError(f"{text!r} is no amount")
    return Decimal(text.replace(",", ""))


def read(path):
    with open(path, newline="") as file:
        return [
            Entry(date.fromisoformat(day), account, parse_amount(amount))
            for day, account, amount in csv.reader(file)
        ]


def balances(entries, until=date.max):
    totals = defaultdict(Decimal)
    for entry in entries:
        if entry.day <= until:
            totals[entry.account] += entry.amount
    return dict(totals)


def report(entries):
    print(json.dumps(balances(entries), default=str, sort_keys=True))
