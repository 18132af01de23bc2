"""Making an aborted answer of vLLM's Responses API say that it is not whole.

vLLM aborts requests when it pauses or sleeps, and when it stops with no `--shutdown-timeout`. It
gives such a response the status "cancelled" only for gpt-oss, and otherwise calls it "completed".
Nothing else in the answer shows that it was cut, so a proxy could not tell.
"""

import functools
from typing import Any


def cancel_aborted_responses(app: Any) -> None:
    """Have this API server give every aborted response the status "cancelled"."""
    serving = getattr(app.state, "openai_serving_responses", None)
    if serving is None:  # The model generates no text.
        return
    # This makes the whole response, which is also what is stored and what ends a stream.
    make_response = serving.responses_full_generator

    @functools.wraps(make_response)
    async def make_marked_response(
        request: Any, sampling_params: Any, results: Any, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        response = await make_response(request, sampling_params, results, context, *args, **kwargs)
        if getattr(response, "status", None) == "completed" and _finish_reason(context) == "abort":
            response.status = "cancelled"
        return response

    serving.responses_full_generator = make_marked_response


def _finish_reason(context: Any) -> Any:
    if hasattr(context, "finish_reason"):  # A context that parses tokens as they come has this.
        return context.finish_reason
    return context.final_output.outputs[0].finish_reason
