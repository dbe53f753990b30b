from importlib import metadata

project, author, release = "cellferry", "The cellferry developers", metadata.version("cellferry")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "conf.py", "tutorials/demo.py", "**/__pycache__"]
html_theme, html_title, html_show_copyright = "furo", "cellferry", False
default_role = "literal"
autosummary_ignore_module_all = False
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_default_options = {"members": True, "member-order": "groupwise"}
napoleon_use_ivar = True
myst_heading_anchors = 3
nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_raise_on_error = True
nb_execution_timeout = 300
suppress_warnings = ["myst-nb.lexer"]  # a tutorial that is not run does not know its language
