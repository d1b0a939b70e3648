"""The encodings to offer for text that is not Unicode. None of them is ever assumed."""

# What Windows writes in each region: the encoding of a table, and that of the names in a zip
# archive, for which it uses the code pages of DOS.
WINDOWS_ENCODINGS = (
    ("cp1252", "cp437"),  # the United States
    ("cp1252", "cp850"),  # Western Europe
    ("cp1250", "cp852"),  # Central Europe
    ("cp1251", "cp866"),  # Cyrillic
    ("cp1253", "cp737"),  # Greek
    ("cp1254", "cp857"),  # Turkish
    ("cp1256", "cp720"),  # Arabic
    ("gbk", "gbk"),  # China
    ("cp932", "cp932"),  # Japan
    ("cp949", "cp949"),  # Korea
    ("cp950", "cp950"),  # Taiwan
)
TABLE_ENCODINGS = tuple(dict.fromkeys(table for table, _ in WINDOWS_ENCODINGS))
ZIP_ENCODINGS = tuple(names for _, names in WINDOWS_ENCODINGS)
