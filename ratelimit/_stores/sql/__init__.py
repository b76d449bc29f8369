"""States as the rows of a table, in SQLite or Postgres. Python decides, within a transaction."""
