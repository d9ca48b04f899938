apiVersion: v2
name: tailwise
description: An OpenAI-compatible gateway that routes across unlike LLM engines
version: 0.4.0
appVersion: 0.4.0
