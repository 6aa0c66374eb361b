"""The page of ``sb3-marl report``: one HTML file without scripts or links to other files."""
