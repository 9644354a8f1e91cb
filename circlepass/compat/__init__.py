"""Other tools' flags and files, mapped onto passes."""
