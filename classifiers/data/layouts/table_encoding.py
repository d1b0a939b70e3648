"""Stops where the reading of a table depends on bytes that are not Unicode."""

from itertools import chain

from classifiers.data import limits
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.tables.cells import is_image_name
from classifiers.data.tables.sheet import TableSource
from classifiers.data.tables.table import Table, parse_table
from classifiers.data.tables.table_text import unknown_encoding
from classifiers.utils.errors import UserError


def parse_decoded(source: TableSource, options: ReadOptions) -> Table:
    """As `parse_table`. Of a table in an unknown encoding, only plain ASCII may be used."""
    if source.is_decoded:
        return parse_table(source, options)
    try:
        table = parse_table(source, options)
    except limits.OverLimit:
        raise
    except UserError as error:  # a key may name a title that was not decoded
        raise unknown_encoding(source.file) from error
    paths = [row.path for row in table.rows if not row.path.isascii()]
    if any(map(is_image_name, paths)) or (paths and table.has_header):
        raise unknown_encoding(source.file)
    if paths or not _has_ascii_labels(table):
        # This is raised only if the table is used, which a file of notes is not.
        return table._replace(doubts=(unknown_encoding(source.file), *table.doubts))
    return table


def _has_ascii_labels(table: Table) -> bool:
    """Groups count too, since their names decide which are held out. So do the chosen titles."""
    titles = [title for title in table.keys.values() if isinstance(title, str)]
    cells = ((*(row.labels or ()), row.group or "", *row.group_cells) for row in table.rows)
    return all("".join(own).isascii() for own in chain([titles, table.classes], cells))
