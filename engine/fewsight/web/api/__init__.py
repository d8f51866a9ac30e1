"""The routes under /api, one module for each resource. `name=` keeps their released operation ids."""
