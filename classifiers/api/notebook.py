"""Shows an HTML page inside a notebook."""

import html


def as_iframe(page: str, title: str) -> str:
    """Wraps a page in an iframe, so that its styles and the notebook's stay apart."""
    style = "width: 100%; height: 720px; border: 1px solid #e3e8ef; resize: vertical"
    return f'<iframe sandbox title="{title}" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
