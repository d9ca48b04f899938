apiVersion: v2
name: tailwise
description: An OpenAI-compatible gateway that routes across unlike LLM engines
version: 0.2.0
appVersion: 0.2.0
