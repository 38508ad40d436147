"""One replica, in a process of its own: units of rows in, Parquet bytes out."""
