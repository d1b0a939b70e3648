"""The HTML pages: a run's report, the preview of its images, and their charts and templates."""
