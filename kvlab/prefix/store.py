"""Packed prefixes in a folder. SQLite makes each change whole, under a kill and between processes."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Protocol

import numpy as np

from kvlab.errors import InputError, require
from kvlab.files.disk import size_text, user_path
from kvlab.numerics.sequences import shared_length
from kvlab.prefix.codec import Packer, one_sequence
from kvlab.prefix.rans import Array

_WAIT_SECONDS = 60
_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, codec BLOB, ids BLOB, cuts INTEGER, size INTEGER, used);
    CREATE TABLE IF NOT EXISTS packed (id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE, data BLOB);
    PRAGMA foreign_keys = ON;
"""


class _Codec(Protocol):
    packer: Packer


class PrefixStore:
    """Holds at most `limit_gb` of prefixes and their token ids. Those used longest ago go first."""

    def __init__(self, folder: str | os.PathLike[str], codec: _Codec, limit_gb: float = 10) -> None:
        require(limit_gb > 0, f"limit_gb must be above 0, not {limit_gb}.")
        self.path, self._packer, self._limit = user_path(folder) / "prefixes.sqlite", codec.packer, limit_gb * 1e9
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the store's folder {self.path.parent}: {error.strerror}.") from error

    def put(self, data: bytes) -> None:
        """Keep a packed prefix, in place of those that it can stand for."""
        packed = self._packer.open(data)
        ids, cuts = packed.ids.astype("<i4"), self._packer.can_cut(packed)
        size = len(data) + ids.nbytes
        require(size <= self._limit, f"This prefix takes {size_text(size)}, more than the whole store. Raise limit_gb.")
        with self._transaction() as database:
            for number, own, _ in self._entries(database):
                if shared_length(own, ids) == len(own) and (cuts or len(own) == len(ids)):
                    database.execute("DELETE FROM entries WHERE id = ?", [number])
            newer = "SELECT id, SUM(size) OVER (ORDER BY used DESC, id DESC) AS total FROM entries"
            past = f"SELECT id FROM ({newer}) WHERE total > ?"
            database.execute(f"DELETE FROM entries WHERE id IN ({past})", [self._limit - size])
            row = packed.codec, ids.tobytes(), cuts, size, time.time_ns()
            added = database.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            database.execute("INSERT INTO packed VALUES (?, ?)", [added, data])

    def get(self, token_ids: Any) -> tuple[bytes, int] | None:
        """The prefix that covers most of the start of these tokens, and how many: give both to `unpack`."""
        ids, least = one_sequence(token_ids).numpy(), self._packer.tables.origin.shortest
        with self._transaction() as database:
            found = [(shared_length(own, ids), len(own), cuts, at) for at, own, cuts in self._entries(database)]
            usable = [(count, -whole, at) for count, whole, cuts, at in found if count >= (least if cuts else whole)]
            if not usable:
                return None
            count, _, number = max(usable)
            database.execute("UPDATE entries SET used = ? WHERE id = ?", [time.time_ns(), number])
            return database.execute("SELECT data FROM packed WHERE id = ?", [number]).fetchone()[0], count

    def _entries(self, database: sqlite3.Connection) -> list[tuple[int, Array, bool]]:
        """Those of this codec."""
        rows = database.execute("SELECT id, ids, cuts FROM entries WHERE codec = ?", self._packer.tables.hashes[:1])
        return [(number, np.frombuffer(ids, "<i4"), cuts) for number, ids, cuts in rows]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, _WAIT_SECONDS)) as database, database:
                database.executescript(f"{_SCHEMA} BEGIN IMMEDIATE;")
                yield database
        except sqlite3.Error as error:
            raise InputError(f"Cannot use the store {self.path}: {error}.") from error
