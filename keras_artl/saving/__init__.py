"""The saved format, its migrations, safe writes and the export."""
