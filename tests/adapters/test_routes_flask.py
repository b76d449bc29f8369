"""What is particular to `RouteLimits` on Flask."""

import flask
import pytest
from flask.views import MethodView

from ratelimit.integrations.flask import RouteLimits
from tests.support.sites import FlaskSite, still_store, with_wraps, without_wraps


@pytest.fixture
def site():
    return FlaskSite(None, None)


def new_view():
    return lambda *_: "ok"


def blueprint(name):
    made = flask.Blueprint(name, __name__)
    made.get(f"/{name}")(new_view())
    return made


def test_blueprints_nest_and_an_exemption_spares_only_what_is_inside_it(site):
    limits = site.start(default="1/day")
    outer = limits.limit("3/day")(blueprint("outer"))
    outer.get("/exempt", endpoint="exempt")(limits.exempt(new_view()))
    for inner in (
        limits.limit("2/day")(blueprint("own")),
        limits.exempt(blueprint("spared")),
        blueprint("bare"),
    ):
        outer.register_blueprint(inner)
    site.app.register_blueprint(outer)
    expected = {"/outer": 3, "/exempt": 6, "/own": 2, "/spared": 6, "/bare": 3}
    assert {url: site.admitted(url) for url in expected} == expected
    assert {site.send("/static/none").status_code for _ in range(3)} == {404}


@pytest.mark.parametrize("listed", [False, True])
def test_the_handlers_of_a_class_count_apart_and_share_its_limit(site, listed):
    limits = site.start()

    class Items(MethodView):
        decorators = (limits.limit("5/day"),) if listed else ()
        get = limits.limit("2/day")(new_view())
        post = limits.limit("2/day")(new_view())
        put = new_view()
        delete = limits.exempt(new_view())

    site.app.add_url_rule("/", view_func=(Items if listed else limits.limit("5/day")(Items)).as_view("items"))
    assert [site.admitted("/", method) for method in ("GET", "HEAD", "POST", "PUT", "DELETE")] == [
        2,
        0,
        2,
        1,
        6,
    ]


def test_a_factory_may_make_several_apps(site):
    limits = RouteLimits(store=still_store())
    views = flask.Blueprint("views", __name__)
    views.get("/")(limits.limit("2/day")(new_view()))
    for _ in range(2):
        site.app = flask.Flask(__name__)
        site.app.register_blueprint(views)
        limits.init_app(site.app)
        assert site.admitted() == 2
        limits.reset()


def test_a_missing_form_field_is_a_missing_key_but_an_abort_answers(site):
    limit = site.start().limit
    site.route("/", limit("2/day", key=lambda request: request.form["user"]))
    site.route("/abort", limit("2/day", key=lambda request: flask.abort(403)))
    assert (site.admitted(), site.send("/abort").status_code) == (2, 403)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda limits, limit, route: route(without_wraps(limit(new_view()))),
        lambda limits, limit, route: limit(with_wraps(route(new_view()))),
        lambda limits, limit, route: route(limits.limit(lambda number: "ok")),
    ],
)
def test_a_limit_that_misses_its_route_fails_the_first_request(site, mistake):
    limit = site.start().limit("1/day")
    site.route("/right", limit)
    mistake(site.limits, limit, site.app.get("/"))
    site.app.testing = True
    with pytest.raises(ValueError, match=r"@limits\.limit"):
        site.send("/right")


@pytest.mark.parametrize("url", ["/view", "/blueprint", "/class"])
def test_without_init_app_a_limited_route_fails(site, url):
    limit, site.app = RouteLimits().limit("1/day"), flask.Flask(__name__)
    site.route("/view", limit)
    site.app.register_blueprint(limit(blueprint("blueprint")))
    site.app.get("/class")(limit(type("Items", (MethodView,), {"get": new_view()})).as_view("items"))
    site.app.testing = True
    with pytest.raises(RuntimeError, match="init_app"):
        site.send(url)


def test_a_limit_may_be_applied_anew_at_each_request(site):
    limits = site.start(default="1/day")

    class Resource(MethodView):
        """It treats `method_decorators` as Flask-RESTful does."""

        method_decorators = (limits.limit("2/day"),)
        get = new_view()

        def dispatch_request(self):
            return self.method_decorators[0](self.get)()

    site.app.add_url_rule("/", view_func=Resource.as_view("items"))
    assert site.admitted(tries=140) == 2
