"""Radix trees of token ids in SQLite. Finding a prefix reads only the nodes on its own path.

`trees` has a tree for each hashed scope, codec and variant. `nodes` has the links, the CRC-32s and each entry's last
use. `contents` has a node's token ids and its codes, which are the bytes of a `Run` or a whole packing (see `Kind`).
"""

import sqlite3
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from kvlab.numerics.sequences import shared_length
from kvlab.prefix.rans import Array
from kvlab.prefix.runs import Run

SCHEMA = (
    "CREATE TABLE trees (id INTEGER PRIMARY KEY, scope BLOB, codec BLOB, kind INTEGER, UNIQUE (scope, codec, kind))",
    """CREATE TABLE nodes (
        id INTEGER PRIMARY KEY, tree INTEGER REFERENCES trees ON DELETE CASCADE, parent INTEGER, token INTEGER,
        tokens INTEGER, ids_crc INTEGER, codes_crc INTEGER, source_tokens INTEGER, size INTEGER, used INTEGER,
        UNIQUE (tree, parent, token))""",
    "CREATE INDEX entries_by_use ON nodes (used) WHERE used IS NOT NULL",
    "CREATE TABLE contents (id INTEGER PRIMARY KEY REFERENCES nodes ON DELETE CASCADE, padding, ids BLOB, codes BLOB)",
    "CREATE TABLE total (size INTEGER)",
    "INSERT INTO total VALUES (0)",
    "CREATE TRIGGER resize AFTER UPDATE OF size ON nodes BEGIN UPDATE total SET size = size + new.size - old.size; END",
    "CREATE TRIGGER free AFTER DELETE ON nodes BEGIN UPDATE total SET size = size - old.size; END",
)
_ROOT = 0  # the parent of a node that begins a prefix


class Kind(IntEnum):
    """What a tree's nodes hold beside their ids."""

    WHOLE = 0  # an entry's last node holds its packing, which cannot be cut
    MIGRATED = 1  # the same for a packing that can be cut. Entries of earlier formats thus keep their very bytes
    SHARED = 2  # every node holds the `Run` of its own tokens


class DamagedNode(Exception):
    def __init__(self, tree: "Tree", node: int, only_codes: bool = False) -> None:
        self.tree, self.node, self._only_codes = tree, node, only_codes

    def remove(self) -> int:
        """Remove the entries that need what is damaged, and count them. No other entry needs a whole packing."""
        if self._only_codes and self.tree.kind != Kind.SHARED:
            self.tree.remove_entry(self.node)
            return 1
        return self.tree.drop(self.node)


@dataclass(frozen=True)
class Node:
    id: int
    start: int
    ids: Array
    source_tokens: int  # the length of the packing that its codes are from
    is_entry: bool  # whether a prefix that was put ends with it

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


@dataclass(frozen=True)
class Tree:
    """The entries of one scope, codec and kind. Every leaf is an entry. The caller holds a transaction."""

    database: sqlite3.Connection
    id: int
    kind: Kind

    @classmethod
    def of(cls, database: sqlite3.Connection, scope: bytes, codec: bytes | None = None) -> list[Self]:
        """The trees of `scope`: those of one codec, or all."""
        query = "SELECT id, kind FROM trees WHERE scope = ?"
        rows = database.execute(f"{query} AND codec = ?", [scope, codec]) if codec else database.execute(query, [scope])
        return [cls(database, number, Kind(kind)) for number, kind in rows]

    @classmethod
    def make(cls, database: sqlite3.Connection, scope: bytes, codec: bytes, kind: Kind) -> Self:
        database.execute("INSERT OR IGNORE INTO trees VALUES (NULL, ?, ?, ?)", [scope, codec, kind])
        return next(tree for tree in cls.of(database, scope, codec) if tree.kind == kind)

    def walk(self, ids: Array) -> tuple[list[Node], int]:
        """The nodes along `ids`, and how many tokens match. The last node may match only in part."""
        query = """SELECT id, ids_crc, source_tokens, used IS NOT NULL FROM nodes
            WHERE tree = ? AND parent = ? AND token = ?"""
        path, count, crc = list[Node](), 0, 0
        while count < len(ids) and (not path or count == path[-1].end):
            row = self.database.execute(query, [self.id, path[-1].id if path else _ROOT, int(ids[count])]).fetchone()
            if row is None:
                break
            number, wanted, source_tokens, is_entry = row
            path.append(Node(number, count, self._ids(number), source_tokens, is_entry))
            if (crc := zlib.crc32(path[-1].ids.tobytes(), crc)) != wanted:
                raise DamagedNode(self, number)
            count += shared_length(path[-1].ids, ids[count:])
        return path, count

    def codes(self, node: int) -> bytes:
        query = "SELECT codes, codes_crc FROM nodes LEFT JOIN contents USING (id) WHERE id = ?"
        codes, crc = self.database.execute(query, [node]).fetchone()
        if not isinstance(codes, bytes) or zlib.crc32(codes) != crc:
            raise DamagedNode(self, node, only_codes=True)
        return codes

    def entry_at_or_after(self, node: int) -> int:
        while not self.database.execute("SELECT used IS NOT NULL FROM nodes WHERE id = ?", [node]).fetchone()[0]:
            if (child := self._any_child(node)) is None:
                raise DamagedNode(self, node)
            node = child
        return node

    def insert(self, ids: Array, codes_of: Callable[[int, int], bytes], used: int) -> list[int]:
        """Add an entry, and give its path. `codes_of(start, end)` gives what a node of those tokens holds.

        A token's steps are finer the nearer it is to the end of its packing. A shared token therefore keeps the codes
        of the shortest packing, which ends nearest to it.
        """
        path, count = self.walk(ids)
        if path and count < path[-1].end:
            self._split(path[-1], ids[:count])
            path, _ = self.walk(ids)
        for node in path:
            if self.kind == Kind.SHARED:
                self.codes(node.id)  # so that no entry is added after a damaged node
                replaced = node.source_tokens > len(ids) or node.source_tokens == len(ids) == count
            else:
                replaced = node.end == len(ids)
            if replaced:
                self._write(node.id, node.ids, codes_of(node.start, node.end), len(ids))
        numbers = [node.id for node in path]
        if count < len(ids):
            numbers.append(self._add(numbers[-1] if numbers else _ROOT, ids, count))
            self._write(numbers[-1], ids[count:], codes_of(count, len(ids)), len(ids))
        self.database.execute("UPDATE nodes SET used = ? WHERE id = ?", [used, numbers[-1]])
        return numbers

    def delete(self, ids: Array, longer: bool = False) -> int:
        """Delete the entry of `ids`, with `longer` also all that begin with them, and count the deleted entries."""
        path, count = self.walk(ids)
        if count < len(ids):
            return 0
        if longer:
            return self.drop(path[-1].id)
        if not path[-1].is_entry or path[-1].end > count:
            return 0
        self.remove_entry(path[-1].id)
        return 1

    def remove_entry(self, node: int) -> None:
        """Remove an entry, and the tokens that no other entry has."""
        self.database.execute("UPDATE nodes SET used = NULL WHERE id = ?", [node])
        if self.kind != Kind.SHARED and self._any_child(node):
            with suppress(DamagedNode):  # the next walk that meets it removes it
                self._write(node, self._ids(node), b"", 0)
        self._prune(node)

    def drop(self, node: int) -> int:
        """Remove a node and all that follows it, and count the entries that were there."""
        below = """WITH RECURSIVE below (id, used) AS (SELECT id, used FROM nodes WHERE id = ? UNION
            SELECT nodes.id, nodes.used FROM below JOIN nodes ON tree = ? AND parent = below.id) SELECT * FROM below"""
        rows = self.database.execute(below, [node, self.id]).fetchall()
        (parent,) = self.database.execute("SELECT parent FROM nodes WHERE id = ?", [node]).fetchone()
        self.database.executemany("DELETE FROM nodes WHERE id = ?", ([number] for number, _ in rows))
        self._prune(parent)
        return sum(used is not None for _, used in rows)

    def _prune(self, node: int) -> None:
        """Remove `node` and its ancestors, as far as they are neither entries nor parents."""
        while self._any_child(node) is None:
            if node == _ROOT:
                self.database.execute("DELETE FROM trees WHERE id = ?", [self.id])
                return
            parent, used = self.database.execute("SELECT parent, used FROM nodes WHERE id = ?", [node]).fetchone()
            if used is not None:
                return
            self.database.execute("DELETE FROM nodes WHERE id = ?", [node])
            node = parent

    def _ids(self, node: int) -> Array:
        query = "SELECT ids, tokens FROM nodes LEFT JOIN contents USING (id) WHERE id = ?"
        stored, tokens = self.database.execute(query, [node]).fetchone()
        if not isinstance(stored, bytes) or len(stored) not in (2 * tokens, 4 * tokens):
            raise DamagedNode(self, node)
        return np.frombuffer(stored, "<u2" if len(stored) == 2 * tokens else "<i4").astype("<i4")

    def _any_child(self, node: int) -> int | None:
        query = "SELECT id FROM nodes WHERE tree = ? AND parent = ? LIMIT 1"
        row = self.database.execute(query, [self.id, node]).fetchone()
        return row and row[0]

    def _split(self, node: Node, prefix: Array) -> None:
        """Move the tokens of `node` that are within `prefix` to a new parent."""
        tokens, codes = len(prefix) - node.start, self.codes(node.id)
        halves = [run.to_bytes() for run in Run.from_bytes(codes).split(tokens)] if self.kind == Kind.SHARED else None
        before, after = halves or (b"", codes)
        (parent,) = self.database.execute("SELECT parent FROM nodes WHERE id = ?", [node.id]).fetchone()
        self.database.execute("UPDATE nodes SET parent = NULL WHERE id = ?", [node.id])
        added = self._add(parent, prefix, node.start)
        moved = [added, int(node.ids[tokens]), node.id]
        self.database.execute("UPDATE nodes SET parent = ?, token = ? WHERE id = ?", moved)
        self._write(node.id, node.ids[tokens:], after, node.source_tokens)
        self._write(added, node.ids[:tokens], before, node.source_tokens)

    def _add(self, parent: int, prefix: Array, start: int) -> int:
        """An empty node for the tokens of `prefix` from `start` on. Its checksum covers the tokens before it too."""
        row = [self.id, parent, int(prefix[start]), zlib.crc32(prefix.astype("<i4").tobytes())]
        insert = "INSERT INTO nodes (tree, parent, token, ids_crc, size) VALUES (?, ?, ?, ?, 0)"
        return self.database.execute(insert, row).lastrowid or 0

    def _write(self, node: int, ids: Array, codes: bytes, source_tokens: int) -> None:
        stored = ids.astype("<u2" if 0 <= ids.min() <= ids.max() < 1 << 16 else "<i4").tobytes()
        padding = _padding(len(stored) + len(codes), *self.database.execute("PRAGMA page_size").fetchone())
        self.database.execute("REPLACE INTO contents VALUES (?, zeroblob(?), ?, ?)", [node, padding, stored, codes])
        self.database.execute(
            "UPDATE nodes SET tokens = ?, codes_crc = ?, source_tokens = ?, size = ? WHERE id = ?",
            [len(ids), zlib.crc32(codes), source_tokens, padding + len(stored) + len(codes), node],
        )


def _padding(size: int, page: int) -> int:
    """How many zeros before `size` bytes of a row push all those bytes into overflow pages.

    Even under secure_delete, SQLite leaves stale copies of rows behind when it rebalances a b-tree. Overflow pages are
    not copied, and are wiped. The b-tree keeps a row's first `least` bytes, and any that do not fill an overflow page
    (https://sqlite.org/fileformat2.html#cell_payload_overflow_pages). The row's header takes 5 to 16 bytes.
    """
    least = (page - 12) * 32 // 255 - 23
    return least + (-5 - size) % (page - 4)


def total_size(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT size FROM total").fetchone()[0])


def evict(database: sqlite3.Connection, limit: float, spared: int = _ROOT) -> None:
    """Remove the entries used longest ago, other than `spared`, until all trees take at most `limit` bytes."""
    oldest = """SELECT nodes.id, tree, kind FROM nodes JOIN trees ON trees.id = tree
        WHERE used IS NOT NULL AND nodes.id != ? ORDER BY used LIMIT 1"""
    while total_size(database) > limit and (row := database.execute(oldest, [spared]).fetchone()):
        Tree(database, row[1], Kind(row[2])).remove_entry(row[0])
