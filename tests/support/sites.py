"""Small apps in FastAPI, Flask and Django, with `RouteLimits`, that one test can drive alike."""

import asyncio
import functools
import inspect
from types import ModuleType

import django
import fastapi
import flask
import httpx
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.test import override_settings
from django.urls import path

from ratelimit import ManualClock, MemoryStore
from ratelimit.integrations import django as for_django
from ratelimit.integrations import fastapi as for_fastapi
from ratelimit.integrations import flask as for_flask
from tests.support.rules import START

PEER, OTHER_PEER = "192.0.2.1", "192.0.2.2"
DEFAULT_MIDDLEWARE = "ratelimit.integrations.django.DefaultLimitMiddleware"


def django_project(**changes):
    """Django is configured once in a process, so each test overrides what it needs."""
    if not settings.configured:
        settings.configure(
            ALLOWED_HOSTS=["*"],
            LOGGING_CONFIG=None,
            REST_FRAMEWORK={
                "DEFAULT_AUTHENTICATION_CLASSES": [],
                "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
                "UNAUTHENTICATED_USER": None,
            },
        )
        django.setup()
    return override_settings(**changes)


def still_store():
    return MemoryStore(clock=ManualClock(START))


def with_wraps(view):
    return functools.wraps(view)(without_wraps(view))


def without_wraps(view):
    def wrapper(*args, **kwargs):
        return view(*args, **kwargs)

    return wrapper


class Site:
    """`start(**options)` makes the app and its `limits`. A view answers with the status in its query."""

    is_asgi = False

    def __init__(self, loop, cleanup, *, async_views=False):
        self.loop, self.cleanup, self.async_views = loop, cleanup, async_views
        self.in_view = lambda: None

    def start(self, **options):
        self.limits = self._start({"store": still_store()} | options)
        return self.limits

    def route(self, url, *decorators):
        """The decorators are in the order in which they would be written."""
        view = self._view()
        if self.async_views:
            sync_view = view

            @functools.wraps(sync_view)
            async def view(*args, **kwargs):
                return await asyncio.to_thread(sync_view, *args, **kwargs)

            view.__signature__ = inspect.signature(vars(view).pop("__wrapped__"))
        for decorate in reversed(decorators):
            view = decorate(view)
        self._add(url, view)

    def send(self, url="/", method="GET", *, peer=PEER, **options):
        request = httpx.Request(method, f"http://testserver{url}", **options)
        if self.is_asgi:
            transport = httpx.ASGITransport(self.app, client=(peer, 1), raise_app_exceptions=False)
            return self.loop.call(httpx.AsyncClient(transport=transport).send, request)
        return httpx.Client(transport=httpx.WSGITransport(self.app, remote_addr=peer)).send(request)

    def admitted(self, *request, tries=6, **options):
        """How many of these requests get through. The others must get a 429."""
        statuses = [self.send(*request, **options).status_code for _ in range(tries)]
        assert set(statuses) <= {200, 429}
        return statuses.count(200)


class FastAPISite(Site):
    is_asgi = True

    def _start(self, options):
        self.app = fastapi.FastAPI()
        return for_fastapi.RouteLimits(self.app, **options)

    def _view(self):
        def view(status: int = 200):
            self.in_view()
            return fastapi.Response(status_code=status)

        return view

    def _add(self, url, view):
        self.app.add_api_route(url, view, methods=["GET", "HEAD", "POST"])

    def on_denial(self, text_of):
        self.app.exception_handler(for_fastapi.RateLimited)(
            lambda request, error: fastapi.Response(text_of(error), 503)
        )


class FlaskSite(Site):
    def _start(self, options):
        self.app = flask.Flask(__name__)
        return for_flask.RouteLimits(self.app, **options)

    def _view(self):
        def view():
            self.in_view()
            return "", int(flask.request.args.get("status", 200))

        return view

    def _add(self, url, view):
        self.app.add_url_rule(url, url, view, methods=["GET", "POST"])

    def on_denial(self, text_of):
        self.app.errorhandler(for_flask.RateLimited)(lambda error: (text_of(error), 503))


class DjangoSite(Site):
    def _start(self, options):
        self.is_asgi, self.urls = self.async_views, ModuleType("urls")
        self.urls.urlpatterns = self.patterns = []
        setting = {name.upper(): value for name, value in options.items()}
        self.cleanup.enter_context(
            django_project(ROOT_URLCONF=self.urls, RATELIMIT=setting, MIDDLEWARE=[DEFAULT_MIDDLEWARE])
        )
        limits = for_django.RouteLimits()
        self.cleanup.callback(setattr, limits, "enabled", True)
        self.cleanup.callback(
            limits._limiters.clear
        )  # All instances share them, and these are about to close.
        self.app = get_asgi_application() if self.is_asgi else get_wsgi_application()
        return limits

    def _view(self):
        def view(request):
            self.in_view()
            return HttpResponse(status=int(request.GET.get("status", 200)))

        return view

    def _add(self, url, view):
        self.patterns.append(path(url[1:], view))

    def on_denial(self, text_of):
        self.urls.handler429 = lambda request, error: HttpResponse(text_of(error), status=503)
