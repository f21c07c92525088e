import shutil

import pytest
from containers import build_images
from deploy_tools import private_network


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    yield build_images(directory)
    shutil.rmtree(directory)  # About a gigabyte, which pytest would keep.


@pytest.fixture
def network():
    with private_network():
        yield


@pytest.fixture
def python_image(images, network):
    """An application's image, with Python but no gpumemd."""
    return images[0]


@pytest.fixture
def image(images, network):
    return images[1]
