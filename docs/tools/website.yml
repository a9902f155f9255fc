# Zensical's settings. website.py adds the menu.
site_name: xtrain
site_description: A transformer trainer that is written to be read
use_directory_urls: false
extra_css: [website.css]

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false  # the reader's own fonts, so that the site loads nothing from elsewhere
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# Only what GitHub and Jupyter understand too, since the same files are read there.
markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
