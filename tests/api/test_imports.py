import graphlib

from support.frameworks import needs


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too."""
    needs("grimp")
    import grimp

    graph = grimp.build_graph("otel_train", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # its CycleError names the modules
    assert order.index("otel_train._internal.hooks.fit") < order.index("otel_train.adapter")
