# Teaches SmolVLM to tell a red light from a green one in small drawings. The question is always the same, so without
# looking it could be right only half of the time. It takes minutes on two CPU cores.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata: {name: images}
spec:
  algorithm: {name: grpo, samplesPerPrompt: 8}
  models:
    actor:
      path: HuggingFaceTB/SmolVLM-256M-Instruct
      freezeVision: true
      optimizer: {learningRate: 1.0e-5, warmupSteps: 2}
  rewards: [{type: python, function: "lights:right_colour"}]
  data:
    train: [{path: lights.jsonl}]
    eval: [{path: held-out.jsonl}]
    promptTemplate: "{question} Answer in one word."
    # One tile of 256 pixels and 16 tokens. The model's own settings would make 17 tiles of 512 pixels of each drawing.
    processorArgs: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}
  sampling: {maxNewTokens: 4}
  batchSize: 4
  steps: 12
  evaluation: {samplesPerPrompt: 4, everySteps: 6}
  files: [images-files]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: images-files}
data:
  lights.py: |
    def right_colour(completions, answer, **columns):
        return [float(said.strip(" .").lower() == colour) for said, colour in zip(completions, answer)]
  # Each image is a PNG of 32 by 32 pixels. A path, relative to this file, would do as well as a data: URL.
  lights.jsonl: |
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXQ7PgEEAfnMBwVxq3dAAAAWUlEQVR42p3OzQ1AQBQE4M/DXaIBpShhL/pUgopEAZtwwGETCTGnyfxl+IOKNkHcSkA7XSRJ4sw1Ag2VQIexaI3oyp0XUlP3A2thbVgCmV1gJ5+t2fzw+QsOFBoKpKUVQrAAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXVzucBGBsm2jF+xeivAAAAUklEQVR42qXLsQ2AMBQD0Zcv6BmJESgyJgUjMBI9SKEISKShAFens82vJFLGHrcJ6PMFUxpF3Q0CHZ1mPJBa8wIbpTUHh0Bhq9VS1gr7/Lh/ywlaWwx2iH+iLgAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXZ9tYlBhTJAQE96DjlAAAAWElEQVR42q3PsQ1CMRRD0fOsDJCGfTIE7JuRMkCkUEDxEQUNt7qyZEsuHiDeBG73l9SoIWh0QacJBiUUjGu9Qf8c/C0b1jU5MIPJESy2YLMEZ56pvl78iyflYg9CG0OuegAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXg89UbLgEhuDCtXGvzAAAAWUlEQVR42q3NsQmAQBBE0beLBRhY0BWhVdqE/WhgAcIZHIJiYuBEnw8zwz8JMcKal0nEVBoMhgZFkASKpEPv3urRPcwX2HE8zIFdUrFILGprbbZ2Xef7zjsnc+4NrsgKPoMAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXW3tYrDjDlEgG9UGIZAAAAVElEQVR42rXNsQmAMBhE4S8/2mckR7DJlC7hSOkT0CIIsbLyqsfBveOvJAq0eJqAsg9YrQMym8BGFiQs5tWC5O35ho7r1VzoAidVoHIKNG0cOWbPDXg4DM6pEnPRAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXO0/AuEgcvvy4pQVxEAAAAWklEQVR42p3PwQnDMABD0WfhAXzpPh6i2dcjeQCDeyiBlBQK1enzQQLxTwoHyGkCj+cbSi9dUGmCRhV0ilCgX+sV2ufgb1gwr2bDCAZbMFmCxRTssceXF/e8AK1/D0J7xyIgAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXo8tQTEiXnIBm1g1/OAAAAXUlEQVR42qXMsQnDMBgF4U8/GiHZRyO48ZYpPIL2cTaIQC4sQ0RwlVc9juP4a2mF/hIXCZ4LZKkM8mBBKOTTGXJCmkiGYgrengb1m3T0Wa40hDcbQq+f0dm3Kfi7A4+gDysBRFvPAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXX9+EaKgsXzSwIpJSMAAAAYElEQVR42p3PsQ2DQABD0XcW9BTJPjdCGvbMCAyUgh6kS3FBAilN4urLli2Zj4p7hS2HE4xz7fBwIxQKYUAVJkxCxeBUL333MvgDNGiXaMEurFiFHYvQaL3+9Pp25z+9AbnFD2ulKLvFAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXk8ugGMQrpGRfy/ZffAAAAWUlEQVR42qXNsQ2AMBAEwfELcpdECSRUSUIJLoncSBAYAicIiYtWq/87fiUtUDfxmGCZG4zGBpkJYSIjEoZ2fH8NSJ35AgfOzpw4EAo7wk5BqKo2vPY9L7kAgRUNfkF+N+8AAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXK2/UnJSUZ0woe6DLpAAAAU0lEQVR42q3MsQ2AMAwEwEsEfUbKCDRMScMIjJSeSFBYSFAgUfDVyX6b1yRmWPI1yUhzDQxKYDIGrk5ClRlQHqsv6GgyB7ZnZ7UHuhb/j+V+/ntOUCQLatqcmZ8AAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXI+dQiIw7hIBbafs0ZAAAAXklEQVR42qXPMQqDUACD4e8FuzvU+7wjdOk9PYIH6uCu8Do8ChVcxEw/CQmEWyqmClt+TvB41w4vT0KhEAZUYcQoVAz+6qXvHgYvQIN2iBbswopV2LEIjdbrs8/ZnS95PA9ry6MntgAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXZ8usmLgAY2SBRiyRgAAAAYUlEQVR42pXOMQoCMQBE0Zdht9/CA+UI23hKPUQOZLG9C7EIQiwEnerzYYbha8q6Q7/nbUK57gMu1gGVShRsxIKF2FCY6hXqbP6CBm02Bzpx4iQ6DkKjER6e41K/fQz+khd8lxCE3bQMsAAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXjy+YXJCPUIBq9F2ehAAAAXElEQVR42p3Muw2DUBBE0bMrCiChny3CZVLE68cJBSCtg4clE9nyRKP5XP5R2Aq95ztJbI9poqJIFlaSlYWkiDm+XgHlxvluGsatGjTJwUlycpD06DHvz/2T84teiLEQLCZJnNoAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXeyOoiJycVxyYZDrPxAAAAUklEQVR42rXLMQ2AMAAF0ddSCbjARCWw1CcSqgIVSCApQyGhAyN/uvzc8bmAghafJ0IoN8zWDlkSexAMckIe8284UYen0bpTnR0OmwmL/ZX/twtu4grSpn53uwAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXw0+slCwXrEAKKtLDSAAAAYklEQVR42p3OsQ2DQBSD4e89kZ6C7HMj0DBlGkZgIAp6kC7FgRLKxNUvW7bMqXgW2Oe8nOQxlQajASkIpA6F1KMnFXR86gHx7fwEFeotWnCQNmykAwupUlt9trYn++s2+J/enjsQdJpYE5IAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXJ5MgwMBEPuwewmIyYAAAAYElEQVR42pXOsQnDMABE0afD7l1kII3gJlMmQ2igFO5jUAoRUEjlqz4f7jgupKw79Ge+JpT7PuBmHVCpRMFGLFiIDYWpXqHO5hI0aLM50IkTJ9FxEBqN8PIel/rjZ/A/H1NSEIRJHTgUAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXazNIKECHSKhFBPBNIAAAAYElEQVR42qXMsQ0CMRQE0fe/XIAT+nERUOVRhPshcQGWTHDiZCICJhqttMNfhAc48rMkbvdTokUjKVSSSiFpBCmg2e4Fqq/gb5kw9mVBl3QWyWCSTAbJ6qufnddzD168Ad/vETAIpknQAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEX03OceBwETwhVm/RQMAAAAW0lEQVR42p3NsQ2EMBBE0bcrCiCgIBfBVUkT7ucIKADJBNZJOALdRF9fmhmeE7HCt+bPJPEpHRZLhyKQAoU0YebWmjEN5g0cOAdz4iA1VJKq9dZu7y9tG3b+ywUk7w5uKPLW4wAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXO2PYgDSbjAQ4OUhCKAAAAU0lEQVR42r3LoQ2AMBgF4Y8/xWPYpyMwKiN0HwweEhDQhCKQnHq53ONNp5+wlKgmME5IdPk2iUwwMFxNjTOpNR+jsLdmZSXYKQRH2e7XMj/vP3ACVBINI2WegQcAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXK9tIcLSArxSIRUCIyAAAAWUlEQVR42qXMsQnDMABE0adD6TWShnCm9BIaSX0MShECdml81efDfR6tlA3s+Zvgvf3gpXRCoxE6lSgoRIXudG/QXII3YMI8mwOGWFiEwUGYTMLHGlTsl+AXT1UPiF36fGIAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXW6fEBGSvsFCo+mud6AAAAXklEQVR42q3OsQ2EMBBE0bcryAkoyCVcQpU04YIIyM+SCXwBZAQ30ddIfzRh/sA3/ZKIrQxYrQOKIAkUyYRFsmBy1wvi0byBiv5oTjRJwynpqBJVH/rhGGf6fh/8Vy7Bdg/CHs+J+gAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEX329ANAxMErhOL4ceGAAAAVklEQVR42q3OsQ2AMBBD0ZcTA1AwECNQwJ6MkIEoMgASFIEiCDpcfVm2ZZ5KpBnidgLScsFgqjDqxFUQ6DA2rR59u/MNBaVxduTAwVHD2V5hs75c/V0nGs8LKUxq0i0AAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXi7NgIACPKJQ2PXgDQAAAAXklEQVR42qXNMQqDQBSE4e89TG/hgTyCRXLKNDlCDmSxvcJaLAE3YOVUPz/DDP8J8YQtfybhNTd4mBosYpYERufygKEzI0I/eAkFtTM79s5UFImP+pXYrO3a+zx4Mwc8Wg3A9lMVCgAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEX59e8gAhgMwAY4F/LoAAAAVElEQVR42rXLsQ2AMBQD0ZevDEAB+2QEGqZkCfaBggGQQoGQiGhocHWyz/yVxFCwxt0ETOMFSb6gl4rGKXSChNxOH6DiEFjYW2dTF4HqIMP8vL9zAsJcC7rlKBENAAAAAElFTkSuQmCC"}
  held-out.jsonl: |
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXj7dQfBirgEiCftskHAAAAV0lEQVR42pXNsQ2AMBAEwfEL55RECSRUSUIJlERuJBMYAmf4otXq/46BpA3KIT4TbGuDLDeYWRAWZkTC1I7frwmpM3/gRu1MxY1wciFcnAhF0Yb3vmcoD3PuDX5uu+AcAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXv4doBCgwUzgitktPsAAAAWklEQVR42q3MsQ2AMBQD0Zcv6BkpI1AwJgUjZCR6kEIRkKCAClenk21ek/Qj6hyXCfTTCWPKBImBoKMjGEitc60y8sN8QEF5mJVKsLMTVNa2WmppsM33n79yAD+0Dypy2nHKAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXZ884YIxbzIh9Xr7LgAAAAWklEQVR42p3MsQ3CMABE0eeT6T2ShwhTZgmP5J5ITgFISQm/+vrSHR9K2cCebwme21seSic0GqFTiYJCVOgu8wbN7fAHmTCv5YAhFhZhcBAmk/CyBhX77fA/TpX8D4iymraQAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEX2ys0ICgoitxETgAbPAAAAYElEQVR42pXPsQnDQABD0XfC6V0k+9wIabxnRvBAKdzbcCmOgA0hxqo+EhKIcxWPCmu+TnCbaoenO6FQCAOqMGIUKga7eum7h8EL0KAdohmbsGARNsxCo/X6y/vXnT/6ABmID2uG4lIJAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXf3d0HEg/uMS1gaSQBAAAAV0lEQVR42q3MuQ2AMBQE0ecvnFMSJTihShKXQEnkIEHAIZwRsNFopFl+XsoFJnGbII8XFAUh0SF0JIQeg3c1oG/MF5ixNGbBTNjYEXa2s6rqCevU/Dw7ANkIDSx8jHoBAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXr+c4UAhoEwgkdPBzjAAAAYElEQVR42pXOsQnDMABE0afD7l1kII3gJlMmQ2igFO5jUAoRUEjlqz4f7jgupKw79Ge+JpT7PuBmHVCpRMFGLFiIDYWpXqHO5hI0aLM50IkTJ9FxEBqN8PIel/rjZ/A/H1NSEIRJHTgUAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXP7+0YBCTrDiTu+D0CAAAAUklEQVR42q3LsQmAMBgF4S/BERwoI9hkSi0cIQM5ghCLX4s0guCrjuMeH5ZU9E1+TCbVG2ZLQDEhS6QwTzyhDOYFTrTBdHo0zRlw2AP6Otz/2gWZKwwmiF9SEgAAAABJRU5ErkJggg=="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXa7OoHHREGrBLps0Z+AAAAUElEQVR42rXLrQ2AMBRG0dMGfAXs85ZgSpboQAg8ooiGBAQ4rrr5fviLxBxY85VkWKLLaOpSpC5BuI8Tiuf9VRr2Z1WpMnatJ4eNAdb7/YMTlHgKaBxNoHEAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXIzeIHAgzXJRpFpHsAAAAAVElEQVR42qXMrQ2AMBhF0dMvDICAfToChilZovuAYACSIhpEHYSnbt4fv5TmjL2IxwnWpUEyNJik3KKnkxkRCUMfvYCKC6Fw9p1DLQjVpb1v/fyTbrmdDHp77cymAAAAAElFTkSuQmCC"}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEXS89cKLwYbwiJdrNLLAAAAZUlEQVR42pXPsQ0CMQBD0ReTAa5hCpbICDS3JyNkCpagueqqSKFASEcFuPr6ki2Z7ylW8MjbBOf1BaW5EiqVsFAIDU0UWBzqFaqPwT9gwDiaCZvQ0YWNSRgMwuxunFzsd/b88P0JdvIRyu23FZsAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "red", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEX15twGDSncAgFEj3OaAAAAU0lEQVR42q3LMQ2AMAAF0ddSCbjARCWw1CcSUIEKJJCUoZDQgbDwp8vPHd8LKKjxfiKEcsFobpAlsQVBJyfkPn+HA2v3VGpzVkeD3WLAZHvkv+8EDYkK0nlrbOEAAAAASUVORK5CYII="}
    {"question": "Is the circle red or green?", "answer": "green", "image": "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAgMAAAAOFJJnAAAACVBMVEX27twcGRQZrgR+NzfoAAAAU0lEQVR42qXOwQmAMBSD4a+PDtCL+3QER+5IvSvUi4IFBcH/FBISwi8SS8UWlxOwrGSkejqZKlAoApXs3kpI5p1XMTDmqLELdLrAThMYbXu6+oUDZuYOK5vUgD0AAAAASUVORK5CYII="}
