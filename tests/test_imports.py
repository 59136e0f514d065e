import grimp


def test_no_module_imports_a_package_that_imports_it():
    """import-linter finds cycles between siblings, but not through `__init__.py`."""
    graph = grimp.build_graph('selfsup', cache_dir=None)
    cycles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if module.startswith(f'{imported}.') and graph.chain_exists(imported, module)
    ]
    assert cycles == []
