import pytest

import bayes_gpua as bg


@pytest.fixture
def open_simulator(browser, tmp_path):
    """Write a simulator and open it offline. An error or a request by the page fails the test."""
    context, errors, requests = browser.new_context(offline=True), [], []
    path = tmp_path / "simulator.html"

    def open_simulator(fit, *args, **settings):
        bg.write_simulator(fit, path, *args, **settings)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_simulator
    context.close()
    assert not errors
    assert set(requests) <= {path.as_uri()}
