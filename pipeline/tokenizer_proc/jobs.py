"""What there is to do for each kind of request, in steps between which others get a turn."""

from collections.abc import Generator

from pipeline.checkpoint.model import Model
from pipeline.messages import Chat, Ids, Questions, Texts, Tokenize, Tokenized
from pipeline.tokenizer_proc.prompts import Prompts
from pipeline.tokenizer_proc.questions import encode_questions

Steps = Generator[None, None, None]


class Jobs:
    def __init__(self, model: Model) -> None:
        self._prompts = Prompts(model)

    def steps(self, job: Tokenize, done: Tokenized) -> Steps:
        """Fills in `done`, except for its grammar, or raises RequestError."""
        encoder, limit = self._prompts.encoder, job.max_model_len
        match job.prompts:
            case Chat():
                prompt, done.reasoning = self._prompts.encode(job.prompts, limit)
                done.prompts.append(prompt)
                done.reasoning_end = self._prompts.reasoning_end
            case Texts(texts, add_special_tokens):
                for text in texts:
                    if done.prompts:
                        yield
                    done.prompts.append(encoder.encode_prompt(text, limit, add_special_tokens))
            case Questions() as asked:
                yield from encode_questions(self._prompts, asked, limit, done)
            case Ids(ids):
                done.text = encoder.decode(ids)
