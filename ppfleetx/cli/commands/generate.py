"""Continue a prompt. Only the continuation goes to standard output, as it is generated."""

from __future__ import annotations

import argparse
import io
import json
import sys
from typing import Any

from ppfleetx.cli.arguments import add_model_arguments, at_least, load_model
from ppfleetx.errors import UserError
from ppfleetx.fileio import read_text
from ppfleetx.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = at_least(0)
    add_model_arguments(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="raw text to continue")
    prompt.add_argument("--prompt-file", metavar="FILE", help="a text file to continue")
    prompt.add_argument(
        "--messages", metavar="FILE", help='a chat to answer, as JSON: a list, or {"messages", "tools"}'
    )
    parser.add_argument("--chat", action="store_true", help="answer the prompt, through the model's chat template")
    parser.add_argument(
        "--chat-template-kwargs",
        metavar="JSON",
        help="the template's variables, such as '{\"enable_thinking\": false}'",
    )
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="an image to ask about; repeatable, implies --chat"
    )
    parser.add_argument("--image-longest-edge", type=at_least(1), metavar="N", help="resize images to N pixels")
    parser.add_argument("--system", metavar="TEXT", help="the system message, with --chat")
    parser.add_argument("--max-new-tokens", type=count, default=128, metavar="N", help="default 128")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy; default 1")
    parser.add_argument("--top-k", type=count, default=0, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest share P")
    parser.add_argument("--repetition-penalty", type=float, default=1.0, metavar="R", help="above 1, repeat less")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this text; repeatable")
    parser.add_argument("--seed", type=count, metavar="N", help="makes sampling repeatable")


def run(args: argparse.Namespace) -> None:
    text = args.prompt if args.prompt_file is None else read_text(args.prompt_file)
    chat = _chat(args, text)

    from ppfleetx.data.text.chat import template_variables
    from ppfleetx.data.text.image_chats import ImageChat
    from ppfleetx.data.text.template import warn_once
    from ppfleetx.generation import Sampling

    sampling = Sampling(
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        repetition_penalty=args.repetition_penalty,
        stop=args.stop,
        seed=args.seed,
    )
    generator = load_model(args)
    if generator.tokenizer is None:
        raise UserError(f"{args.model} has no tokenizer. Name the one that it was trained with in --tokenizer.")
    if chat is None:
        completion = generator.prepare(text, sampling)
    else:
        messages, variables, images = chat
        generator.tokenizer = tokenizer = generator.tokenizer.resizing_images(args.image_longest_edge)
        prompt: list[int]
        if tokenizer.images is not None:
            prompt = ImageChat.of(messages, images, tokenizer).prompt(warn_once, template_variables({}, variables))
        elif images:
            raise UserError(f"{args.model} comes with no image processor, so it cannot read images.")
        else:
            prompt = generator.chat_prompt(messages, **variables)
        completion = generator.prepare(prompt, generator.for_chat(sampling))

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character.
    for piece in generator.pieces(completion):
        print(piece, end="", flush=True)
    print(flush=True)
    if completion.finish_reason == "length" and len(completion.token_ids) < args.max_new_tokens:
        logger.warning("The model's context of %d tokens is full, so the text ends here.", generator.max_positions)


def _chat(args: argparse.Namespace, text: str) -> tuple[list[Any], dict[str, Any], list[Any]] | None:
    """The messages, the template's variables and further images, unless the prompt is raw text."""
    if not args.chat and args.messages is None and not args.image:
        flags = {"--system": args.system, "--chat-template-kwargs": args.chat_template_kwargs}
        for flag, value in (flags | {"--image-longest-edge": args.image_longest_edge}).items():
            if value is not None:
                raise UserError(f"{flag} needs --chat: without it the prompt is raw text.")
        return None

    from ppfleetx.data.text.chat import check_messages, template_variables
    from ppfleetx.data.text.image_chats import listed_images

    variables = _json(args.chat_template_kwargs or "{}", "--chat-template-kwargs")
    if not isinstance(variables, dict):
        raise UserError("--chat-template-kwargs must be a JSON object, such as '{\"enable_thinking\": false}'.")
    row = (
        [{"role": "user", "content": text}] if args.messages is None else _json(read_text(args.messages), args.messages)
    )
    row = row if isinstance(row, dict) else {"messages": row}
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages = check_messages(row.get("messages"), any_role=True, images=True)
    return system + messages, template_variables(row) | variables, [*listed_images(row), *args.image]


def _json(text: str, source: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid JSON: {error}.") from None
