from support.fake_record import rank, records  # noqa: F401
