# Marti's three roles on arithmetic
extends: arithmetic.yaml
workflow:
  roles:
    - name: generator
      prompt: "{{ prompt }}"
    - name: verifier
      prompt: "{{ prompt }}\nDraft: {{ generator }}\nIs the draft right?"
    - name: refiner
      prompt: "Draft: {{ generator }}\nReview: {{ verifier }}\n{{ prompt }}"
algorithm: marti
rollout.group_size: 4
