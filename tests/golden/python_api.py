"""Describe the signatures of the documented Python API."""

import inspect
import pkgutil

# The parameter names that the documentation gives. Other required parameters are pinned by count alone.
_DOCUMENTED_PARAMETERS = {
    "fewsight:Recognizer": "gallery model find config camera state preprocessing device miss_cost calibrator gate",
    "fewsight:Recognizer.recognize": "bgr time boxes",
    "fewsight:Recognizer.recognize_still": "bgr boxes",
    "fewsight:Recognizer.finish": "",
    "fewsight:Recognizer.reset": "",
    "fewsight:Recognizer.embed": "",
    "fewsight:Recognizer.reload_gallery": "",
    "fewsight:Camera": "name address format quality key trusted_network",
    "fewsight:Camera.send": "time boxes trigger",
    "fewsight:Subscriber": "address cameras results events timeout status key",
    "fewsight:Verifier": "model",
    "fewsight:Verifier.probability": "",
    "fewsight:Verifier.probabilities": "",
    "fewsight:Strangers": "gallery state",
    "fewsight:Strangers.groups": "",
    "fewsight:Strangers.name": "label",
    "fewsight:Strangers.reject": "",
    "fewsight:Strangers.dismiss": "",
    "fewsight:Preprocessing": "mean std size",
    "fewsight:oslo": "steps lambda_xi lambda_z standard_likelihood",
    "fewsight:prototypes": "",
    "fewsight:nearest_neighbours": "",
    "fewsight_export:export_module": "",
}


def describe_signatures(package):
    lines = set()
    for name, documented_parameters in _DOCUMENTED_PARAMETERS.items():
        if name.startswith(f"{package}:"):
            lines.update(_describe_signature(name, documented_parameters.split()))
    return lines


def _describe_signature(name, documented_parameters):
    signature = inspect.signature(pkgutil.resolve_name(name))
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    yield f"{name} requires {sum(parameter.default is parameter.empty for parameter in parameters)} arguments"
    for index, parameter in enumerate(parameters):
        if parameter.name not in documented_parameters:
            continue
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            default = "" if parameter.default is parameter.empty else f", default {parameter.default!r}"
            yield f"{name} takes the keyword {parameter.name}{default}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at index {index}"
