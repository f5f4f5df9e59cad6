from importlib.metadata import version as installed_version

project = "sb3-primaldual"
version = release = installed_version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "sphinx_rtd_theme"
html_show_copyright = False
exclude_patterns = ["_build"]
myst_heading_anchors = 2
autodoc_member_order = "bysource"
autodoc_typehints = "description"
