"""Turn equations into MathML while building, so that a page needs no script from the network."""

from docutils import nodes
from docutils.utils.math import MathError
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator


def write_equation(translator: HTML5Translator, node: nodes.Element) -> None:
    try:
        mathml = tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block))
    except MathError as error:
        logging.getLogger(__name__).warning("bad equation: %s", error, location=node)
    else:
        translator.body.append(mathml)
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write_equation, None), (write_equation, None))
