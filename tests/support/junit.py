"""JUnit reports, checked as they are read."""

import os
from xml.etree import ElementTree

import pytest


def read_junit(data):
    """The root of a well-formed report that has properties only where Jenkins's schema allows them."""
    root = ElementTree.fromstring(data)
    assert not root.findall(".//testcase/properties") and "skipped" not in root.attrib
    return root


def properties(element):
    return {p.get("name"): p.get("value") for p in element.iter("property")}


def jenkins_schema():
    if not os.environ.get("CROSSKERN_JUNIT_SCHEMA"):
        pytest.skip("CROSSKERN_JUNIT_SCHEMA does not name junit-10.xsd; docs/pytest.md says where it is")
    import xmlschema

    return xmlschema.XMLSchema(os.environ["CROSSKERN_JUNIT_SCHEMA"])
