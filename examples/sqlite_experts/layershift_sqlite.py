"""Keeps each expert that is used in a SQLite file, say on a fast disk while the GGUF is on NFS."""

import sqlite3
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from layershift.expert_stores import ExpertKey, ExpertModel, ReadingStore

CREATE = "CREATE TABLE IF NOT EXISTS experts (name TEXT PRIMARY KEY, data BLOB)"


class SqliteStore(ReadingStore):
    defaults: ClassVar[Mapping[str, str]] = {"path": "experts.sqlite"}

    def __init__(self, model: ExpertModel, options: Mapping[str, str]) -> None:
        super().__init__(model, options)
        self.prefix = f"{model.architecture}/{model.fingerprint()}"  # models may share the file
        self.lock = threading.Lock()  # `read` runs in several threads
        path = Path(self.options["path"]).expanduser()
        self.db = sqlite3.connect(path, check_same_thread=False)
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute(CREATE)

    def read(self, key: ExpertKey) -> bytes:
        name = f"{self.prefix}/{key.layer}/{key.expert}"
        with self.lock:
            row = self.db.execute("SELECT data FROM experts WHERE name = ?", [name]).fetchone()
        if row:
            return row[0]
        data = bytes(self.model.read(key))
        with self.lock, self.db:
            self.db.execute("INSERT OR IGNORE INTO experts VALUES (?, ?)", [name, data])
        return data

    def close(self) -> None:
        super().close()  # waits for the reads that have begun
        self.db.close()
