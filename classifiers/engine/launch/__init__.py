"""Starting the processes of a job, and stopping them on a signal."""
