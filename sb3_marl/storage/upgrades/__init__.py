"""All that the files of earlier releases need, with a module for each kind of content.

A reader passes the content of a version 1 file through these functions once. The rest of the package then only knows
the current layout.
"""
