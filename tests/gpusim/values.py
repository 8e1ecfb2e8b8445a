"""An agent that gives PyTorch's small tensors the values that ``memkit estimate`` gives them."""

import types

from memkit.plugins import when_imported


def start(settings):
    when_imported("torch", _intercept)


def _intercept(torch):
    from memkit_torch.dispatch import Interceptor, call_in_new_threads
    from memkit_torch.dry_run.operations import Call, describe
    from memkit_torch.dry_run.questions import Questions
    from memkit_torch.dry_run.values import Values

    questions = Questions(types.SimpleNamespace(note=lambda text: None, give_up=print), torch, Values(torch))

    def dispatch(function, args, kwargs):
        call = Call.of(function, args, kwargs)
        if describe(function).is_view or not call.is_on_card or any(tensor.is_meta for tensor in call.tensors):
            return call.run()
        return questions.run(call)

    interceptor = Interceptor(dispatch, allows_compiling=True)
    interceptor.enter()
    call_in_new_threads(interceptor.enter)
