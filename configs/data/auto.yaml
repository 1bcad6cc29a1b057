# Time the layout that data.path has.
layout: auto
