"""What one request cost, and what it would cost with other usage."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal

from minitransformer.providers.models import makers_name
from minitransformer.providers.prices import Tariff
from minitransformer.providers.reported import Counts, Response
from minitransformer.providers.usage import Usage, total
from minitransformer.traffic.explain.envelopes import Envelope

_STANDARD = (None, "", "auto", "default", "standard", "standard_only", "batch")
# OpenAI's and Vertex's. Bedrock has the region in the model's name, which the price list knows.
_REGIONAL_HOST = re.compile(
    r"https://([a-z]{2}\.api\.openai\.com|[\w-]+-aiplatform\.googleapis\.com|aiplatform\.\w+\.rep\.)"
)


@dataclass(frozen=True)
class Bill:
    tariff: Tariff | None = None
    extra: Decimal = Decimal(0)  # fees, and whatever else the tariff does not give
    why_unpriced: str = ""

    def dollars(self, usage: Usage) -> Decimal:
        return max(self.extra + (self.tariff.dollars(usage) if self.tariff else 0), Decimal(0))


def bill_of(envelope: Envelope, name: str, response: Response, runs: list[Usage]) -> Bill:
    """`runs` has the usage of each time that the model ran, if the response says."""
    counts = response.usage or Counts()
    try:
        tariff = _tariff(envelope, name, response, counts)
        listed = tariff.dollars(total(runs))
        if counts.charged is not None:
            return Bill(tariff, counts.charged - listed)
        if counts.has_audio or response.made_pictures:
            raise ValueError("audio and generated pictures have prices of their own")
        paid = tariff.fee("web_searches", response.web_searches)
        paid += tariff.fee("storage_searches", response.calls("file_search"))
        for run, usage in zip(counts.billed_runs, runs, strict=False):
            is_other = run.model and makers_name(run.model)[0] != tariff.model  # such as an advisor
            own = (
                replace(tariff, model=run.model or "", cloud=None, speed=None)
                if is_other
                else tariff
            )
            paid += own.dollars(usage)
        return Bill(tariff, paid - listed)
    except ValueError as error:
        return (
            Bill(why_unpriced=str(error)) if counts.charged is None else Bill(extra=counts.charged)
        )


def _tariff(envelope: Envelope, name: str, response: Response, counts: Counts) -> Tariff:
    """A request only asks for a tier, a speed or a region. The response says what it got."""
    asked, (model, cloud) = envelope.body, makers_name(name)
    tier = counts.service_tier or response.service_tier or asked.get("service_tier")
    speed = counts.speed or asked.get("speed")
    is_regional = bool(_REGIONAL_HOST.match(envelope.url))
    return Tariff(
        model,
        (cloud, name.rpartition("/")[2] if cloud == "aws" else model) if cloud else None,
        envelope.is_batch or tier == "batch",
        None if tier in _STANDARD else str(tier),
        None if speed in _STANDARD else str(speed),
        (counts.inference_geo or asked.get("inference_geo")) == "us" or is_regional,
    )
